"""GPU requests in the kinds that operators add, and fixed slices."""

import contextlib
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from hardware.trees import MI300X, Tree, run_vgpu
from placement.machines import Machine
from vgpu.base.units import format_cu_list
from vgpu.errors import VgpuError
from vgpu.kubernetes.deviceplugin.layouts import CHART_SIZES, read_layouts
from vgpu.kubernetes.plan.manifests import read_manifest
from vgpu.kubernetes.plan.plan import make_plan

# In the samples, RES stands for a container's resources, BOX for such a container, and POD for a pod of it.
RES = "{limits: {amd.com/gpu: 1}}"
BOX = f"{{name: c, resources: {RES}}}"
POD = f"{{spec: {{containers: [{BOX}]}}}}"


@pytest.fixture
def read(tmp_path):
    def read(kind, spec, more=""):
        group, _, kind = kind.rpartition("/")
        text = f"apiVersion: {group or 'x.example'}/v1\nkind: {kind}\n"
        text += f"metadata: {{name: w}}\nspec: {{{spec}}}\n{more}"
        (tmp_path / "in.yaml").write_text(text.replace("POD", POD).replace("BOX", BOX).replace("RES", RES))
        return read_manifest(str(tmp_path / "in.yaml"))

    return read


def counts(manifest):
    return {one.name.partition("/w")[2].strip("/"): one.replicas for one in manifest.workloads}


COUNTED = [
    ("RayCluster", "headGroupSpec: {template: POD}", {"head": 1}),
    ("RayJob", "rayClusterSpec: {workerGroupSpecs: [{groupName: g, replicas: 3, template: POD}]}", {"g": 3}),
    (
        "RayService",
        "rayClusterConfig: {workerGroupSpecs: [{groupName: a, minReplicas: 2, numOfHosts: 2, template: POD},"
        " {groupName: b, replicas: 9, maxReplicas: 5, template: POD}]}",
        {"a": 4, "b": 5},
    ),
    (
        "PyTorchJob",
        "pytorchReplicaSpecs: {Master: {template: POD}, Worker: {replicas: 3, template: POD}}",
        {"Master": 1, "Worker": 3},
    ),
    ("MPIJob", "slotsPerWorker: 8, mpiReplicaSpecs: {Worker: {replicas: 2, template: POD}}", {"Worker": 2}),
    ("TrainJob", "trainer: {numNodes: 4, resourcesPerNode: RES}", {"trainer": 4}),
    ("Notebook", "template: POD", {"": 1}),
    ("Rollout", "replicas: 3, template: POD", {"": 3}),
    ("LeaderWorkerSet", "replicas: 2, leaderWorkerTemplate: {size: 3, workerTemplate: POD}", {"worker": 6}),
    (
        "LeaderWorkerSet",
        "replicas: 2, leaderWorkerTemplate: {size: 3, leaderTemplate: POD, workerTemplate: POD}",
        {"leader": 2, "worker": 4},
    ),
    (
        "JobSet",
        "replicatedJobs: [{name: j, replicas: 2,"
        " template: {spec: {parallelism: 4, completions: 3, template: POD}}}]",
        {"j": 6},
    ),
    ("batch.volcano.sh/Job", "minAvailable: 1, tasks: [{name: t, replicas: 5, template: POD}]", {"t": 5}),
    (
        "InferenceService",
        "predictor: {minReplicas: 2, model: {resources: RES}},"
        " transformer: {minReplicas: 0, containers: [BOX]}",
        {"predictor": 2, "transformer": 1},
    ),
    ("InferenceService", "predictor: {minReplicas: 3, triton: {resources: RES}}", {"predictor/triton": 3}),
    (
        "LLMInferenceService",
        "replicas: 2, parallelism: {data: 8, dataLocal: 2}, template: {containers: [BOX]},"
        " worker: {containers: [BOX]}, prefill: {replicas: 3, template: {containers: [BOX]}}",
        {"": 2, "worker": 6, "prefill": 3},
    ),
    (
        "serving.knative.dev/Service",
        "template: {metadata: {annotations: {autoscaling.knative.dev/min-scale: '3'}},"
        " spec: {containers: [BOX]}}",
        {"": 3},
    ),
    (
        "SparkApplication",
        "driver: {cores: 1}, executor: {instances: 4, gpu: {name: amd.com/gpu, quantity: 1}}",
        {"executor": 4},
    ),
    (
        "AppWrapper",
        "components: [{template: {apiVersion: batch/v1, kind: Job, metadata: {name: j},"
        " spec: {parallelism: 2, template: POD}}}]",
        {"components/j": 2},
    ),
]


@pytest.mark.parametrize(("kind", "spec", "expected"), COUNTED, ids=[row[0] for row in COUNTED])
def test_each_kind_has_its_count(read, kind, spec, expected):
    manifest = read(kind, spec)
    assert counts(manifest) == expected
    assert all(one.request for workload in manifest.workloads for one in workload.containers)
    assert manifest.notes == []


DOUBTED = [
    (
        "Mystery",
        "pools: [{name: p, replicas: 3, template: POD}]",
        {"p": 3},
        "Mystery counts pods, and goes by",
    ),
    ("HelmRelease", "values: {replicaCount: 2, resources: RES}", {"": 2}, "goes by its replicaCount"),
    ("TrainJob", "trainer: {resourcesPerNode: RES}", {"trainer": 1}, "its runtime decides"),
    ("RayCluster", "workerGroupSpecs: [{groupName: g, maxReplicas: 8, template: POD}]", {"g": 0}, "is 8"),
    ("apps/Deployment", "replicas: 0, template: POD", {"": 0}, "0 pods: it is scaled to none"),
    (
        "InferenceService",
        "predictor: {model: {resources: RES}, workerSpec: {pipelineParallelSize: 3, containers: [BOX]}}",
        {"predictor": 1, "predictor/worker": 2},
        "may divide the GPUs differently",
    ),
    (
        "Workflow",
        "parallelism: 4, templates: [{name: main, steps: [[{template: a, withItems: [1, 2, 3]}],"
        " [{template: b, withSequence: {count: '9'}}]]}, {name: a, container: BOX}, {name: b, script: BOX}]",
        {"a": 3, "b": 4},
        "which steps overlap",
    ),
    ("ServingRuntime", "containers: [BOX]", {}, "starts no pod by itself"),
    (
        "Workflow",
        "templates: [{name: a, container: {resources: {limits: {amd.com/gpu: '{{inputs.parameters.n}}'}}}}]",
        {},
        "filled in only when it runs",
    ),
    ("Workflow", """podSpecPatch: '{"limits": {"amd.com/gpu": 1}}'""", {}, "at spec.podSpecPatch"),
    ("Mystery", "wants: {amd.com/gpu: 2}", {}, "amd.com/gpu at spec.wants"),
    ("ResourceClaim", "devices: {requests: [{deviceClassName: gpu.amd.com}]}", {}, "class gpu.amd.com"),
    ("Pod", "containers: [{resources: {limits: {amd.com/notebook: 1}}}]", {}, "give --layouts"),
]


@pytest.mark.parametrize(("kind", "spec", "expected", "note"), DOUBTED, ids=[row[3] for row in DOUBTED])
def test_what_cannot_be_counted_or_placed_is_named(read, kind, spec, expected, note):
    manifest = read(kind, spec)
    assert counts(manifest) == expected
    assert manifest.notes[0].startswith(f"{kind.rpartition('/')[2]}/w")
    assert note in manifest.notes[0]
    assert manifest.may_want_gpu


@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        ("ResourceQuota", "hard: {amd.com/gpu: 4}"),
        ("Service", "selector: {app: w}"),
        (
            "Pod",
            "nodeSelector: {amd.com/gpu.family: AI}, containers: [{resources: {limits: {amd.com/nic: 1}}}]",
        ),
        ("Mystery", "containers: 3, annotations: text, model: {resources: [a]}, resources: {limits: none}"),
    ],
)
def test_what_asks_for_no_gpu_draws_no_remark(read, kind, spec):
    assert read(kind, spec) == ([], [])


def test_an_autoscaler_raises_the_count(read):
    scaler = "{scaleTargetRef: {kind: Deployment, name: w}, minReplicas: 3, maxReplicas: 5}"
    more = f"---\nkind: HorizontalPodAutoscaler\nmetadata: {{name: h}}\nspec: {scaler}"
    manifest = read("apps/Deployment", "template: POD", more)
    assert counts(manifest) == {"": 3}
    assert "maxReplicas is 5" in manifest.notes[0]


def test_an_object_whose_owner_is_in_the_file_is_not_counted_again(read):
    pod = "---\nkind: Pod\nmetadata: {name: w%s, ownerReferences: [{kind: Job, name: %s}]}\n"
    pod += "spec: {containers: [BOX]}\n"
    manifest = read("batch/Job", "template: POD", pod % (1, "w") + pod % (2, "elsewhere"))
    assert [one.name for one in manifest.workloads] == ["Job/w", "Pod/w2"]


def test_any_damage_to_a_sample_gives_a_plan_or_an_error(read):
    def places(value):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            if isinstance(value[key], (dict, list)):
                yield from places(value[key])

    @settings(max_examples=300, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from(COUNTED + DOUBTED), st.data())
    def check(row, data):
        spec = yaml.safe_load(f"{{{row[1]}}}".replace("POD", POD).replace("BOX", BOX).replace("RES", RES))
        parent, key = data.draw(st.sampled_from(list(places(spec))))
        parent[key] = data.draw(st.sampled_from([None, -1, 1.5, "x", True, [1], [[{}]], {"name": {}}]))
        with contextlib.suppress(VgpuError):
            assert all(one.replicas >= 0 for one in read(row[0], json.dumps(spec)[1:-1]).workloads)

    check()


def asking(*limits):
    containers = ", ".join(
        f"{{name: c{n}, resources: {{limits: {{{one}}}}}}}" for n, one in enumerate(limits)
    )
    return f"containers: [{containers}]"


def shown(outcomes):
    return [
        " ".join(f"{one.gpu.index}:{format_cu_list(one.cu_mask)}" for one in outcome.allocations)
        or outcome.problem
        for outcome in outcomes
    ]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (asking("amd.com/gpu: 1, amd.com/nic: 1, amd.com/vnic: 2"), ["0:0-303"]),
        (asking("amd.com/gpu-quarter: 1", "amd.com/gpu-half: 1"), ["0:0-75", "0:152-303"]),
        (asking("amd.com/gpu-quarter: 2", "amd.com/gpu-quarter: 3"), ["0:0-151", "1:0-227"]),
        (asking("amd.com/gpu-quarter: 5, amd.com/gpu-half: 0"), ["0:0-303 1:0-75"]),
        (asking("amd.com/gpu-quarter: 9"), ["cannot reserve 9 of amd.com/gpu-quarter: 8 of 8 are free"]),
        (
            asking("amd.com/gpu-half: 4") + ", initC" + asking("amd.com/gpu-half: 1")[1:],
            ["0:0-151", "0:0-303 1:0-303"],
        ),
        (
            asking("amd.com/gpu-quater: 1"),
            ["unknown resource 'amd.com/gpu-quater' (did you mean amd.com/gpu-quarter?)"],
        ),
        (
            asking("amd.com/gpu-half: 1, amd.com/gpumem: 1024"),
            ["it asks for both amd.com/gpu-half and amd.com/gpumem (keep one of them)"],
        ),
    ],
)
def test_the_charts_sizes_and_other_devices(read, spec, expected):
    machine = Machine("mi300x", "mi300x")
    assert (
        shown(make_plan(read("Pod", spec).workloads, machine.gpus, [], machine.policy).outcomes) == expected
    )


def test_the_charts_sizes_are_the_ones_in_its_values(tmp_path):
    values = yaml.safe_load((Path(__file__).parents[2] / "deploy/helm/vgpu/values.yaml").read_text())
    (tmp_path / "layouts.yaml").write_text(json.dumps(values["stock"]))
    sizes = dict(read_layouts(str(tmp_path / "layouts.yaml")).sizes)
    del sizes["amd.com/gpu"]  # a whole GPU under either scheduler
    assert sizes == CHART_SIZES


def test_layouts_decide_what_is_offered(tmp_path):
    Tree(tmp_path).add(MI300X)
    (tmp_path / "layouts.yaml").write_text(
        "resources: {example.com/notebook: {memory: 8G}, gpu-half: {cores: 50}}\n"
        "layouts: [{nodes: [lab], slices: {example.com/notebook: 2}}, {slices: {gpu-half: 2}}]"
    )
    wanted = ["example.com/notebook"] * 3 + ["amd.com/gpu-half", "amd.com/gpumem"]
    pods = "---\n".join(f"kind: Pod\nspec: {{{asking(f'{name}: 1')}}}\n" for name in wanted)
    options = ("--json", "--layouts", tmp_path / "layouts.yaml", "--node-name", "lab")
    plan = json.loads(run_vgpu(tmp_path, "plan", *options, "-", stdin=pods, status=1).stdout)
    assert [one["status"] for one in plan] == ["placed", "placed", "no-room", "no-room", "mistake"]
    assert plan[0]["gpus"][0]["memory_bytes"] == 8 << 30
    assert "no GPU here is cut into those" in plan[3]["problem"]
