"""First of all: does this set-up give numbers that someone else printed, on their very prompts?"""

import pytest

from circuit_claims import Request, Table, every, matches_printed

pytestmark = pytest.mark.claim(finding="ioi", subject="gpt2", origin="setup")
TOLERANCE = 0.002


def is_the_notebooks_model(job):
    model, dtype = job.subject.model.partition("@")[0], job.subject.dtype
    return (model, dtype) == (job.study.settings["notebook"]["model"], "float32")


@pytest.mark.claim("notebook-figures", needs=is_the_notebooks_model)
def test_the_notebooks_logit_differences_come_out(lab, study, check):
    """The eight logit differences that TransformerLens's notebook prints come out within 0.002."""
    first, rows = study.settings["notebook"]["first_token"], study.settings["notebook"]["rows"]
    results = lab.measure(
        [Request(prompt=first + row["prompt"], answers=[row["right"], row["wrong"]]) for row in rows]
    )
    outcomes, gaps = [], []
    for row, result in zip(rows, results, strict=True):
        ours, printed = result.logit_difference(row["right"], row["wrong"]), row["logit_difference"]
        outcomes.append(matches_printed(ours, printed, "the notebook", within=TOLERANCE))
        gaps.append([row["prompt"], printed, round(ours, 4)])
    table = Table(
        caption="The notebook's logit differences.", columns=["prompt", "printed", "here"], cells=gaps
    )
    check(every(outcomes, [row["prompt"] for row in rows], f"each is within {TOLERANCE}").showing(table))
