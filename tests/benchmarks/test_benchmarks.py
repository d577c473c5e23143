"""The manual shows the committed results, and the tables bear with a run that is incomplete."""

import dataclasses

import pytest

from benchmarks import pages
from benchmarks.harness.jobs import ROOT
from benchmarks.harness.markdown import NOT_MEASURED
from benchmarks.harness.results import ALONE, JBS, Record, Results
from benchmarks.registry import FAMILIES, jobs_of

pytestmark = pytest.mark.once

RUN = pages.load(pages.RESULTS)


def results_of(*records: Record) -> Results:
    return Results("a GPU", "abc1234", cores=2, records={record.key: record for record in records})


@pytest.mark.skipif(not RUN, reason="no results are committed")
def test_the_manual_shows_the_committed_results():
    assert not any(results.tiny for results in RUN.values())
    stale = [path.name for path, text in pages.rendered(RUN).items() if path.read_text() != text]
    assert not stale, "run `python -m benchmarks docs`"


@pytest.mark.parametrize("keeps_jbs", [True, False], ids=["without peers", "without jbs"])
def test_tables_are_made_from_half_a_run(keeps_jbs):
    def half(results: Results) -> Results:
        records = {key: record for key, record in results.records.items() if (record.library == JBS) == keeps_jbs}
        return dataclasses.replace(results, records=records)

    files = pages.rendered({family: half(RUN.get(family) or results_of()) for family in FAMILIES})
    assert "Against blksprs" not in files[ROOT / "docs" / "performance.md"]


def test_a_missing_family_is_said_to_be_missing():
    tables = pages.tables({"attention": results_of()})
    assert tables["matmul"] == NOT_MEASURED
    assert "`matmul`" in tables["setup"]


def test_losses_are_against_a_peers_fastest_form():
    records = [Record("won", JBS, seconds=1), Record("won", "JAX", seconds=2), Record("lost", JBS, seconds=2)]
    records += [Record("lost", "JAX", "slow", seconds=4), Record("lost", "JAX", "fast", seconds=1)]
    losses = pages.tables({"logits": results_of(*records)})["losses"]
    assert losses.splitlines()[2:] == ["| `logits` | lost | 2000.000 | JAX | 0.50x |"]


def test_a_peer_is_set_against_the_time_of_jbs_that_was_taken_like_its_own():
    ours = Record("work", JBS, seconds=1, in_turns=True), Record("work", JBS, ALONE, seconds=2)
    results = results_of(*ours, Record("work", "a", seconds=4, in_turns=True), Record("work", "b", seconds=4))
    assert [results.speedup("work", peer) for peer in "abc"] == [4, 2, None]


def test_a_score_function_is_set_against_its_baseline_and_its_peers():
    work = "soft cap, forward"
    records = [Record("causal, forward", JBS, seconds=2), Record(work, JBS, "score_mod", seconds=4)]
    records += [Record(work, "Tokamax", "default", seconds=8), Record(work, "Tokamax", "tuned", seconds=3)]
    tables = pages.tables({"programmable": results_of(*records)})
    row = "| soft cap, forward, by `score_mod` | 4000.000 |"
    assert tables["programmed scores"].splitlines()[2:] == [f"{row} 2.00x | 0.75x |"]
    assert tables["losses"].splitlines()[2:] == [f"| `programmable` {row} Tokamax | 0.75x |"]


def test_an_optional_job_is_not_missed():
    results = dataclasses.replace(results_of(), finished=[job.name for job in jobs_of("moe")])
    assert len(jobs_of("moe", with_optional=True)) > len(results.finished)
    assert "`moe`" not in pages.tables({"moe": results})["setup"]


def test_the_moe_headline_says_if_the_peer_was_not_autotuned():
    def race(work: str, seconds: float) -> list[Record]:
        return [Record(work, JBS, seconds=1), Record(work, "SonicMoE", seconds=seconds)]

    untuned, tuned = race("even routing, forward", 3), race("even routing, forward, SonicMoE autotuned", 2)
    assert "| 3.00x SonicMoE without autotuning |" in pages.headlines({"moe": results_of(*untuned)})
    assert "| 2.00x SonicMoE |" in pages.headlines({"moe": results_of(*untuned, *tuned)})


def test_results_survive_their_file(tmp_path):
    results = results_of(Record("work", JBS, seconds=0.25, error=0.0, amount=8), Record("work", "JAX", "a", seconds=1))
    results.save(tmp_path / "logits.json")
    assert pages.load(tmp_path) == {"logits": results}


def test_only_the_text_between_markers_is_rewritten():
    page = "Before\n<!-- benchmarks: a -->\nold\n<!-- /benchmarks -->\nAfter\n"
    assert pages.filled(page, {"a": "new"}) == page.replace("old", "\nnew\n")
    with pytest.raises(ValueError, match="no benchmark makes a table called 'a'"):
        pages.filled(page, {})


@pytest.mark.parametrize("family", FAMILIES)
def test_every_job_names_a_function(family):
    jobs = jobs_of(family, with_optional=True)
    assert len({job.name for job in jobs}) == len(jobs)
    for job in jobs:
        *module, function = job.target.split(".")
        assert f"def {function}(" in ROOT.joinpath("benchmarks", *module).with_suffix(".py").read_text()
