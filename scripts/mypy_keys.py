"""A mypy plugin. mypy refuses `record["misspelt"]` by itself, and this refuses `.get("misspelt")`
too, which would quietly read as unmeasured."""

from mypy.nodes import StrExpr
from mypy.plugin import Plugin
from mypy.plugins.default import DefaultPlugin
from mypy.types import TypedDictType, get_proper_type


class Keys(Plugin):
    def get_method_hook(self, fullname):
        if not fullname.endswith(("._TypedDict.get", ".Mapping.get")):
            return None
        mypys_own = DefaultPlugin(self.options).get_method_hook(fullname)

        def check(context):
            record, (key,) = get_proper_type(context.type), context.args[0]
            is_literal = isinstance(record, TypedDictType) and isinstance(key, StrExpr)
            if is_literal and key.value not in record.items:
                context.api.fail(f'{record} has no key "{key.value}"', key)
            return mypys_own(context) if mypys_own else context.default_return_type

        return check


def plugin(_version):
    return Keys
