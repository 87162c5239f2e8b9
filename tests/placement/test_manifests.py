import json
from pathlib import Path

import pytest
import yaml

from placement.machines import Machine
from vgpu.base.units import GIB, format_cu_list
from vgpu.errors import VgpuError
from vgpu.kubernetes.plan.manifests import read_manifest
from vgpu.kubernetes.plan.plan import make_plan

SAMPLE = Path(__file__).with_name("workloads.yaml").read_text()
OBJECTS = list(yaml.safe_load_all(SAMPLE))


@pytest.fixture
def read(tmp_path):
    def read(content, encoding="utf-8"):
        (tmp_path / "in.yaml").write_text(
            content if isinstance(content, str) else json.dumps(content), encoding
        )
        return read_manifest(str(tmp_path / "in.yaml"))

    return read


@pytest.fixture
def plan(read):
    def plan(content, *models, encoding="utf-8"):
        machine = Machine(*models)
        return make_plan(read(content, encoding).workloads, machine.gpus, [], machine.policy).outcomes

    return plan


def container(name, percent, **fields):
    limits = {"amd.com/gpucores": percent, "amd.com/gpumem-percentage": percent}
    return {"name": name, "resources": {"limits": limits}, **fields}


def pod(*containers, annotations=None, **spec):
    metadata = {"name": "p", "annotations": annotations}
    return {"kind": "Pod", "metadata": metadata, "spec": {"containers": containers, **spec}}


def workload(kind, template, **spec):
    return {"kind": kind, "metadata": {"name": "w"}, "spec": {"template": template, **spec}}


def cu_lists(outcomes):
    return [
        format_cu_list(outcome.allocations[0].cu_mask) if outcome.allocations else outcome.status
        for outcome in outcomes
    ]


FORMS = {
    "yaml": (SAMPLE, "utf-8"),
    "notepad": (SAMPLE.replace("\n", "\r\n"), "utf-8-sig"),
    "powershell": (SAMPLE, "utf-16"),
    "latin-1 comment": ("# d\u00e9p\u00f4t\n" + SAMPLE, "latin-1"),
    "empty documents": (f"---\n# Source: chart\n---\n{SAMPLE}---\n", "utf-8"),
    "quoted": (SAMPLE.replace("16384", '"16Ki"').replace(": 25", ": '25'"), "utf-8"),
    "merged": (SAMPLE.replace("cpu: 500m", "<<: {amd.com/gpucores: 99}"), "utf-8"),
    "json array with tabs": (json.dumps(OBJECTS, indent="\t"), "utf-8"),
    "json stream": ("\n".join(map(json.dumps, OBJECTS)), "utf-8"),
    "json with separators": ("\n---\n".join(map(json.dumps, OBJECTS)), "utf-8"),
    "kubectl list": (json.dumps({"kind": "List", "items": OBJECTS}), "utf-8"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_manifest_gives_one_plan(plan, form):
    outcomes = plan(FORMS[form][0], encoding=FORMS[form][1])
    assert [outcome.name for outcome in outcomes] == [
        "Deployment/chat#1/server",
        "Deployment/chat#2/server",
        "Job/tune/train",
    ]
    assert [outcome.allocations[0].memory_bytes // GIB for outcome in outcomes] == [16, 16, 32]
    assert cu_lists(outcomes) == ["0-75", "76-151", "152-227"]


@pytest.mark.parametrize(
    ("document", "pods"),
    [
        (workload("Deployment", pod(container("c", 5)), replicas=0), 0),
        (workload("StatefulSet", pod(container("c", 5)), replicas="3"), 3),
        (workload("Job", pod(container("c", 5)), parallelism=4, completions=2), 2),
        (workload("Job", pod(container("c", 5)), completions=9), 1),
        (
            {"kind": "CronJob", "spec": {"jobTemplate": workload("", pod(container("c", 5)), parallelism=2)}},
            2,
        ),
    ],
)
def test_pods_that_run_at_once(plan, document, pods):
    assert len(plan(document)) == pods


def test_replicas_that_do_not_fit_are_reported_once(plan):
    outcomes = plan(
        [workload("Deployment", pod(container("c", 40)), replicas=10**9), pod(container("late", 20))]
    )
    assert cu_lists(outcomes) == ["0-120", "121-241", "no-room", "242-301"]
    assert outcomes[2].name == "Deployment/w#3-1000000000/c"
    assert "held by Deployment/w#1/c" in outcomes[2].problem


def test_a_pod_gets_all_or_nothing(plan):
    outcomes = plan([pod(container("a", 60), container("b", 60)), pod(container("c", 100))])
    assert cu_lists(outcomes) == ["blocked", "no-room", "0-303"]


def test_init_containers_overlap_their_pod_but_sidecars_do_not(plan):
    first = [container("side", 25, restartPolicy="Always"), container("warm", 60), container("load", 25)]
    outcomes = plan([pod(container("app", 50), initContainers=first), pod(container("next", 15))])
    assert cu_lists(outcomes) == ["0-75", "76-257", "76-151", "76-227", "258-302"]


@pytest.mark.parametrize(
    ("annotations", "index"),
    [
        ({}, 0),
        ({"hami.io/gpu-scheduler-policy": "spread"}, 1),
        ({"amd.com/use-gputype": "h100, W79"}, 2),
        ({"amd.com/nouse-gpu-uuid": "GPU-0000000000000001"}, 1),
    ],
)
def test_hamis_annotations_steer_a_pod(plan, annotations, index):
    pods = [pod(container("a", 10)), pod(container("b", 10), annotations=annotations)]
    assert plan(pods, "mi300x", "mi300x", "w7900")[1].allocations[0].gpu.index == index


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"resources": {"limits": {"amd.com/gpumem": "4Gi"}}}, "write 4096 for 4 GiB"),
        ({"resources": {"limits": {"amd.com/gpumem": None}}}, "whole number of MiB"),
        ({"resources": {"limits": {"amd.com/GPU": 1}}}, "did you mean amd.com/gpu?"),
        ({"resources": {"limits": {"amd.io/gpumem": 1024}}}, "did you mean amd.com/gpumem?"),
        ({"resources": {"requests": {"amd.com/gpu": 1}}}, "not in limits"),
        ({"resources": {"requests": {"amd.com/gpu": 1}, "limits": {"amd.com/gpu": 2}}}, "wants them equal"),
        ({"resources": {"amd.com/gpu": 1}}, "under resources.limits"),
        ({"resources": {"limit": {"amd.com/gpu": 1}}}, "under resources.limits"),
        ({"resources": None, "limits": {"amd.com/gpu": 1}}, "under resources.limits"),
        ({"resources": {"limits": [{"amd.com/gpu": 1}]}}, "must be a mapping"),
    ],
)
def test_a_mistake_is_explained_and_the_rest_is_planned(plan, fields, message):
    wrong, right = plan([pod({"name": "c", **fields}), pod(container("d", 25))])
    assert wrong.status == "mistake"
    assert message in wrong.problem
    assert right.status == "placed"


def test_what_is_passed_over_is_named(read):
    nvidia = pod({"name": "c", "resources": {"limits": {"nvidia.com/gpu": 1, "amd.com/gpu": 0}}})
    manifest = read([nvidia, workload("PodTemplate", pod(container("c", 5)))])
    assert manifest.workloads == []
    assert "nvidia.com/gpu" in manifest.notes[0]
    assert "PodTemplate/w is passed over" in manifest.notes[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no Kubernetes object"),
        ("just words", "document 1 has no kind"),
        ("kind: deployment", "write Deployment"),
        ("kind: \uff32ayJob", "write RayJob"),
        ("```yaml\nkind: Pod\n```", "remove the lines of ```"),
        ("kind:\xa0Pod\nspec: {}", "no-break"),
        ("kind: Pod\nkind: Job", "line 2.*--- missing"),
        ("kind: Pod\nspec:\n\tcontainers: []", "line 3.*tabs"),
        ("kind: Pod\nspec: {{ .Values.spec }}", "helm template"),
        ("kind: Pod\nspec: !!python/name:os.system", "line 2"),
        ("kind: Pod\0", "neither YAML nor JSON"),
        ("kind: Deployment\nspec: {containers: [{}]}", "spec.template.spec.containers is missing"),
        ("kind: Pod\nspec: {containers: {name: c}}", "must be a list"),
        (SAMPLE.replace("replicas: 2", "replicas: -2"), "Deployment/chat: replicas is -2"),
        ("kind: Pod\nx: !!int ''", "neither YAML nor JSON"),
        ("kind: Pod\nmetadata: {name: 0x" + "f" * 5000 + "}", "containers is missing"),
        ("[" * 100_000, "neither YAML nor JSON"),
        (" " * (5 << 20), "larger than 4 MiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_file_that_cannot_be_read_is_refused(read, text, message):
    with pytest.raises(VgpuError, match=f"in.yaml.*{message}"):
        read(text)


def test_nested_merges_do_not_multiply(read):
    levels = "".join(f"l{n}: &l{n} {{<<: [*l{n - 1}, *l{n - 1}]}}\n" for n in range(1, 60))
    assert len(read("l0: &l0 {a: 1}\n" + levels + SAMPLE).workloads) == 2
