import html
import re
import shutil

import pytest

from dlprof.analysis.derived import rederive
from dlprof.records.run import read_runs
from dlprof.reports import contents, sections, sweep
from dlprof.reports.blocks import Facts, Table, spans

from support import STORED

NAMES = sorted(path.name.partition(".")[0] for path in (STORED / "schema1").iterdir())


def texts(block):
    if isinstance(block, Table):
        cells = [*block.headers, *(cell for row in block.rows for cell in row)]
    elif isinstance(block, Facts):
        cells = [cell for row in block.rows for cell in row]
    else:
        cells = [getattr(block, "text", "")]
    return [span.text for cell in cells for span in spans(cell)]


@pytest.mark.parametrize("name", NAMES)
def test_the_page_has_all_that_the_terminal_has(name, stored, cli, tmp_path):
    copy = shutil.copytree(stored / "schema1" / name, tmp_path / "copy")
    cli("report", str(copy))
    body = (copy / "report.html").read_text().partition("</main>")[0]
    page = html.unescape(re.sub(r"<[^>]+>", "", body))
    runs = [rederive(run) for run in read_runs(copy)]
    is_sweep = len(runs) > 1
    chapters = (
        contents.sweep_chapters(runs, sweep.best(runs))
        if is_sweep
        else contents.run_chapters(runs[0])
    )
    shown = [part for chapter in chapters for part in chapter.parts if not part.is_detail]
    wanted = [text for part in shown for block in part.blocks for text in texts(block)]
    assert len(wanted) > 20
    assert [text for text in wanted if text not in page] == []


NEW_SECTION = """
from dlprof.reports.blocks import Facts
from dlprof.reports.blocks import LoaderSection

SECTION = LoaderSection("Threads", 77, lambda view: [Facts([("Torch", "<b>7 threads")])])
"""


def test_a_new_section_is_one_file(stored, cli, tmp_path, monkeypatch, request):
    (tmp_path / "threads.py").write_text(NEW_SECTION)
    monkeypatch.setattr(sections, "__path__", [*sections.__path__, str(tmp_path)])
    contents.all_sections.cache_clear()
    request.addfinalizer(contents.all_sections.cache_clear)
    copy = shutil.copytree(stored / "schema1/run", tmp_path / "copy")
    assert "Torch  <b>7 threads" in cli("report", str(copy)).stdout
    assert "&lt;b&gt;7 threads" in (copy / "report.html").read_text()
