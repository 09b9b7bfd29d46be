"""The manual's examples run, and its links lead somewhere. manual.py has the rules."""

import functools
import re
import subprocess

import manual
import pytest


@pytest.fixture(autouse=True)
def _in_a_new_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")  # The planner warns of a short trace.
@pytest.mark.parametrize("page", manual.pages_for(None))
def test_the_examples_of_a_page_run(page):
    manual.run(page)


def test_few_examples_are_skipped_and_those_in_python_parse():
    skipped = [each for page in manual.PAGES for each in manual.examples(page) if each.is_skipped]
    assert len(skipped) <= 5
    for block in skipped:
        if block.language == "python":
            block.compiled()


@functools.cache
def flags_of(program, command):
    line = [manual.BUILD / "bin" / program, command, "--help"]
    return re.findall(r"--[\w-]+", subprocess.check_output(line, text=True))


def test_every_command_and_flag_that_a_page_names_exists():
    unknown = []
    for page in manual.PAGES:
        text = (manual.ROOT / page).read_text()
        lines = re.findall(r"`([^`]+)`", manual.FENCE.sub("", text))
        for block in manual.examples(page):
            lines += block.commands if block.language in ("sh", "console") else []
        for line in lines:
            if call := re.search(r"(?:^|bin/)(embtier|tierbench)\s+([a-z]+)([^#]*)", line):
                known = flags_of(call[1], call[2])
                unknown += [(page, x) for x in re.findall(r"--[\w-]+", call[3]) if x not in known]
    assert not unknown


def test_links_lead_to_files_and_headings():
    pages = [*manual.PAGES, "CHANGELOG.md", "CONTRIBUTING.md"]
    assert not [(page, link) for page in pages for link in manual.broken_links(page)]


def test_the_readme_leads_to_every_page():
    assert set(manual.PAGES) - set(manual.links("README.md")) == {"README.md"}


@pytest.mark.parametrize(
    "language, code, words",
    [
        ("python", "assert 1 == 2, 'wrong'", "wrong"),
        ("py", "pass", "label it"),
        ("text", "A page of prose.", "no example to run"),
        ("", "embtier info store", "label it"),
        ("sh", "embtier info \\\n absent", "this failed"),
        ("console", "$ embtier info absent | cat", "this failed"),
        ("sh", "embtier --help  # prints 2", "It printed"),
        ("sh", "embtier serve absent --port 6380", "serve absent"),
        ("sh", "embtier serve absent", "name the port"),
        ("c", "void f(void) { embtier_absent(); }", "this failed"),
        ("c", "int main(void) { return 1; }", "this failed"),
    ],
)
def test_a_wrong_example_is_caught(tmp_path, language, code, words):
    (tmp_path / "page.md").write_text(f"```{language}\n{code}\n```\n")
    with pytest.raises(AssertionError, match=words):
        manual.run(tmp_path / "page.md")


def test_a_wrong_link_is_caught(tmp_path):
    text = "# A `b`, c_d\n```\n# Code\n```\n[1](#a-b-c_d) [`2`](page.md#code) [3\n4](absent.md)"
    (tmp_path / "page.md").write_text(text)
    assert manual.broken_links(tmp_path / "page.md") == ["page.md#code", "absent.md"]
