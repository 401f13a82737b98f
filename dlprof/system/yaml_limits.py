"""Refuses YAML that would take for ever to load, or that says one thing twice."""

import io

import yaml

# A plan or a config has a few hundred values, and a long list of arguments some thousands.
MOST_BYTES, MOST_VALUES, DEEPEST = 256 << 10, 50_000, 64


def check_yaml(content: str | bytes) -> None:
    """Raise a YAMLError if a key is repeated, or if aliases or nesting make `content` too large."""
    loader = yaml.SafeLoader(io.StringIO(content) if isinstance(content, str) else content)
    try:
        root = loader.get_single_node()
    except RecursionError:
        raise yaml.MarkedYAMLError(problem=f"it is nested over {DEEPEST} deep") from None
    left, count = [(root, 0)] if root else [], 0
    while left:
        (node, depth), count = left.pop(), count + 1
        if count + len(left) > MOST_VALUES or depth > DEEPEST:
            problem = f"with its aliases, it has over {MOST_VALUES:,} values or {DEEPEST} levels"
            raise yaml.MarkedYAMLError(problem=problem)
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats([key for key, _ in node.value])
            left += ((each, depth + 1) for pair in node.value for each in pair)
        elif isinstance(node, yaml.SequenceNode):
            left += ((each, depth + 1) for each in node.value)


def _refuse_repeats(keys: list[yaml.Node]) -> None:
    seen = set()
    for key in (each for each in keys if isinstance(each, yaml.ScalarNode) and each.value != "<<"):
        if key.value in seen:
            problem = f"it has the key {key.value} twice"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        seen.add(key.value)
