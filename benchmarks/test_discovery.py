"""How well `discover` does with no options on SmolLM2-360M, and how long it takes."""

from pathlib import Path

import pytest

from benchmarks.processes import CLI, run
from circuit_claims.record.reading import read_record
from circuit_claims.spec.subject import load_subject

STUDIES = sorted((Path(__file__).parent / "studies").glob("*/*.toml"))


@pytest.fixture
def found(script, timed, report, tmp_path):
    """Runs `discover` and then one claim, and returns that claim's cases."""

    def cases(study, claim):
        model, subject = load_subject("smollm2-360m")[0].model, tmp_path / "found.toml"
        command = CLI, "discover", f"--study={study}", f"--model={model}", f"--out={subject}"
        took, peak = timed(lambda: run(*command), rounds=1, warmup=0)
        report(seconds=took, scripts=took / script, peak_gb=peak)
        options = f"--study={study}", f"--subject={subject}", f"--out={tmp_path}"
        run(CLI, "verify", *options, "-k", "test_3_swap or test_4_world", codes=(0, 1))
        return read_record(tmp_path).runs[0].claim(claim).cases

    return cases


@pytest.mark.parametrize("study", STUDIES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_small_study(found, report, study):
    outcomes = [case.holds for case in found(study, "swap") if case.holds is not None]
    assert outcomes
    report(swapped=sum(outcomes), of=len(outcomes))


def test_world(found, report):
    [case] = found("world", "swap-rate")
    worked, tried = (sum(map(sum, case.details[table])) for table in ("worked", "tried"))
    assert tried
    report(swap_rate=worked / tried)
