"""What the terminal, the citation and the report say, and how briefly."""

from pathlib import Path

from circuit_claims.swap.study import SwapStudy

PUBLISHED = "--subject=gemma-2-2b-published"


def test_a_caveat_goes_wherever_the_verdicts_go(verify, cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(SwapStudy, "caveats", lambda self, subject: [f"the edit is odd on {subject.name}"])
        done = verify(PUBLISHED)
    replay = verify("--subject=out", out="again")
    texts = [done.text, replay.text, cli("cite", "again").text, cli("compare", "out", "again").text]
    for text in [*texts, Path("again/report.html").read_text()]:
        assert "the edit is odd on gemma-2-2b-published" in text
