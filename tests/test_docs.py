"""The examples in the manual run, its links lead somewhere, and it names everything public."""

import re

import pytest
from helpers import ROOT, examples

import invtorch
import invtorch.testing

pytestmark = pytest.mark.cpu_only
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    for library in re.findall(r"^(?:import|from) (zuko|normflows|transformers)", text, re.MULTILINE):
        pytest.importorskip(library)
    for example in examples(page):
        exec(compile(example, str(page), "exec"), namespace)
    links = re.findall(r"\]\((?!http|#)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_has_every_public_name():
    text = (ROOT / "docs" / "reference.md").read_text("utf-8")
    names = [*invtorch.__all__, *invtorch.nn.__all__, *invtorch.testing.__all__, *invtorch.convert.__all__]
    assert [name for name in names if not re.search(rf"`[\w.]*\b{name}\b", text)] == []
