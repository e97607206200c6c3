import base64
import os
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from sverl_gym.errors import InputError
from sverl_gym.reporting import report
from tests.results import samples

TITLE = "</title><script>document.title = 'ran'</script> Şimşek"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return report(tmp_path_factory.mktemp("report") / "report.html", *samples.one_of_each().values(), title=TITLE)


def assert_whole_and_inert(page):
    assert not page.tags & {"script", "link", "iframe"}
    for text in (TITLE, *samples.AWKWARD, "Which features can be dropped?", "How to read", "conditional_scores"):
        assert text in page.text
    pictures = [link for link in page.links if not link.startswith("#")]
    assert len(pictures) == 12
    assert all(base64.b64decode(link.removeprefix("data:image/png;base64,"))[:4] == b"\x89PNG" for link in pictures)


def test_the_page_holds_everything_and_needs_nothing(path):
    assert_whole_and_inert(Page(path.read_text("utf-8")))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_reads_the_page_as_we_do(path, tmp_path):
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + (" no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else "")
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}", path.as_uri()]
    assert_whole_and_inert(Page(subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()))


def test_backticks_become_code_except_in_the_users_names(tmp_path):
    names, reason = ["`speed`", "<b>x</b>"], "No `P` and no `<i>`."
    result = samples.explanation(2, feature_names=names, notes=("Raise `budget` for `speed`.",))
    source = report(tmp_path / "a.html", replace(result, diagnostics={"method_reason": reason})).read_text("utf-8")
    assert "Raise <code>budget</code> for `speed`." in source and "No <code>P</code>" in source
    page = Page(source)
    assert "`" not in page.text.replace("`speed`", "") and "<b>x</b>" in page.text and "i" not in page.tags


def test_wrong_arguments_leave_no_file(tmp_path):
    result = samples.evaluation()
    for arguments in [(tmp_path / "a.html",), (tmp_path / "a.html", [result]), (result, tmp_path / "a.html")]:
        with pytest.raises(InputError, match=r"as in report\("):
            report(*arguments)
    assert not list(tmp_path.iterdir())
