"""What a pod may ask to borrow and lend, within the admin's bounds."""

import pytest
import yaml

from support import CHECKOUT
from vgpu.base.units import GIB, Share
from vgpu.errors import VgpuError
from vgpu.kubernetes.elastic import Bounds, Terms, read_bounds, read_terms

CARD_BYTES = 100 * GIB
ALL = {
    "max-memory": "80Gi",
    "max-cores": "100",
    "lend": "cores, memory",
    "best-effort": "true",
    "priority": "High",
}


def bounds_from(tmp_path, text):
    (tmp_path / "elastic.yaml").write_text(text)
    return read_bounds(str(tmp_path / "elastic.yaml"))


def test_terms_within_the_bounds_are_kept():
    terms = read_terms(ALL, Bounds(max_priority="high"), CARD_BYTES)
    assert terms == Terms(80 * GIB, Share(100), frozenset({"cores", "memory"}), True, "high")
    assert read_terms({}, Bounds(), CARD_BYTES) == Terms()
    assert read_terms({"max-memory": "1T"}, Bounds(), CARD_BYTES).notes == ()
    assert read_terms({"best-effort": True}, Bounds(max_cores_percent=40), CARD_BYTES).max_cores == Share(40)


def test_terms_past_the_bounds_are_cut_with_a_note(tmp_path):
    bounds = bounds_from(tmp_path, "{maxMemory: 50%, maxCores: 60, lend: [cores], bestEffort: false}")
    terms = read_terms(ALL, bounds, CARD_BYTES)
    assert terms._replace(notes=()) == Terms(Share(50), Share(60), frozenset({"cores"}))
    allowed = ["at most 50 GiB", "at most 60", "only cores", "no best-effort slices", "at most normal"]
    assert [note.partition("this cluster allows ")[2] for note in terms.notes] == allowed


@pytest.mark.parametrize("zero", ["0", "0%", "0Gi", "0.0 GB"])
def test_a_bound_of_zero_allows_no_loan(tmp_path, zero):
    terms = read_terms(
        ALL, bounds_from(tmp_path, f"{{maxMemory: {zero}, maxCores: 0, lend: []}}"), CARD_BYTES
    )
    assert terms._replace(notes=()) == Terms(lend=frozenset())


def test_the_charts_defaults_are_those_without_a_file(tmp_path):
    values = yaml.safe_load((CHECKOUT / "deploy/helm/vgpu/values.yaml").read_text())
    assert bounds_from(tmp_path, yaml.dump(values["elastic"])) == read_bounds(None) == Bounds()
    assert bounds_from(tmp_path, "{}") == Bounds()


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("max_cores", "50", "did you mean vgpu/max-cores?"),
        ("max-cores", "0.5", "bad vgpu/max-cores '0.5'.*write 50"),
        ("max-memory", "lots", "vgpu/max-memory"),
        ("max-memory", "16384", "vgpu/max-memory"),
        ("max-memory", "0", "must be more than 0"),
        ("max-memory", ["1G"], "not a size"),
        ("lend", "true", "write cores, memory"),
        ("best-effort", "maybe", "write true or false"),
        ("priority", "1", "write high, normal or low"),
    ],
)
def test_a_mistake_names_the_key(key, value, words):
    with pytest.raises(VgpuError, match=words):
        read_terms({f"vgpu/{key}": value}, Bounds(), CARD_BYTES, "vgpu/")


@pytest.mark.parametrize("text", ["[1]", "maxcores: 5", "maxCores: 101", "maxPriority: low", "lend: [cpu]"])
def test_a_mistake_in_the_bounds_names_the_file(tmp_path, text):
    with pytest.raises(VgpuError, match=r"elastic\.yaml: "):
        bounds_from(tmp_path, text)
