"""How many pods each kind of object makes of the pod templates in it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from vgpu.kubernetes.documents import ManifestError
from vgpu.kubernetes.pods import GPU_RESOURCE
from vgpu.request.values import show, whole_number


class Part(NamedTuple):
    """A mapping somewhere in an object."""

    table: dict[Any, Any]
    kind: str  # of the innermost object that holds it
    path: tuple[str, ...] = ()  # the keys that lead to it from that object. Lists add nothing
    parent: Part | None = None
    label: str = ""  # what tells it from its siblings, such as a worker group's name

    @property
    def up(self) -> Part:
        return self.parent or self

    def lineage(self) -> list[Part]:
        """From the outermost object down to this."""
        return [*self.parent.lineage(), self] if self.parent else [self]


class Count(NamedTuple):
    pods: int
    doubts: list[str]  # why the cluster may run another number


def within(table: dict[Any, Any], *path: str) -> dict[Any, Any]:
    """Empty unless it is a mapping: an unknown kind may use these names for anything."""
    for key in path:
        table = child if isinstance(child := table.get(key), dict) else {}
    return table


def table_at(parent: dict[Any, Any], *path: str) -> dict[Any, Any]:
    for depth, key in enumerate(path, 1):
        child = parent.get(key) or {}
        if not isinstance(child, dict):
            raise ManifestError(
                f"{'.'.join(path[:depth])} must be a mapping, not {show(child)}", "check its indentation"
            )
        parent = child
    return parent


def tables_in(value: object) -> Iterator[dict[Any, Any]]:
    """The value if it is a mapping, or the mappings of a list, or of lists in a list."""
    if isinstance(value, dict):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from tables_in(item)


def is_placeholder(value: object) -> bool:
    """Argo, Tekton and Katib fill these in when they run."""
    return isinstance(value, str) and any(mark in value for mark in ("{{", "$(", "${"))


def read_count(table: Mapping[Any, Any], key: str, default: int = 1) -> int:
    value = table.get(key)
    number = default if value is None or is_placeholder(value) else whole_number(value)
    if number is None or not 0 <= number < 1 << 31:
        raise ManifestError(f"{key} is {show(value)}", "write a whole number")
    return number


def _replicas(part: Part) -> int:
    return read_count(part.table, "replicas")


def _job_pods(job: Part) -> int:
    pods = read_count(job.table, "parallelism")
    return min(pods, read_count(job.table, "completions", pods))


def _ray_workers(group: Part) -> int:
    wanted = max(read_count(group.table, "replicas", 0), read_count(group.table, "minReplicas", 0))
    replicas = min(wanted, read_count(group.table, "maxReplicas", wanted))
    return 0 if group.table.get("suspend") is True else replicas * read_count(group.table, "numOfHosts")


def _set_workers(template: Part) -> int:
    """`size` counts the leader, which is made from this template too unless it has its own."""
    return max(0, read_count(template.up.table, "size") - bool(template.up.table.get("leaderTemplate")))


def _knative_pods(template: Part) -> int:
    """One that scales to zero still needs a pod to answer."""
    annotations = within(template.table, "metadata", "annotations")
    keys = ("min-scale", "minScale", "initial-scale", "initialScale")
    return max(1, *(read_count(annotations, f"autoscaling.knative.dev/{key}") for key in keys))


def _kserve_workers(workers: Part) -> int:
    """As many nodes as hold all the model's parts, less the predictor's own."""
    gpus = read_count(workers.table, "tensorParallelSize") * read_count(workers.table, "pipelineParallelSize")
    container = next(tables_in(workers.table.get("containers")), workers.table)
    node_gpus = read_count(table_at(container, "resources", "limits"), GPU_RESOURCE) or 1
    return max(0, math.ceil(gpus / node_gpus) - 1)


def _llm_workers(worker: Part) -> int:
    parallelism = within(worker.up.table, "parallelism")
    size = read_count(parallelism, "pipeline")
    if parallelism.keys() & {"data", "dataLocal"}:
        size = read_count(parallelism, "data") // (read_count(parallelism, "dataLocal") or 1)
    return _replicas(worker.up) * max(0, size - 1)


def _argo_pods(template: Part) -> int:
    """The widest loop over this template, within the bounds on parallelism."""
    widths = [1]
    for caller in tables_in(template.up.table.get("templates")):
        for step in tables_in([caller.get("steps"), table_at(caller, "dag").get("tasks")]):
            if step.get("template") == template.table.get("name"):
                items, sequence = step.get("withItems"), table_at(step, "withSequence")
                span = abs(read_count(sequence, "end", 0) - read_count(sequence, "start", 0)) + 1
                width = read_count(sequence, "count", span if "end" in sequence else 1)
                width = len(items) if isinstance(items, list) else width
                widths.append(min(width, read_count(caller, "parallelism", 0) or width))
    return min(max(widths), read_count(template.up.table, "parallelism", 0) or max(widths))


# Kubernetes' own kinds, and where each keeps its pod.
CORE_KINDS = {
    "Pod": "spec",
    **dict.fromkeys(
        ("Deployment", "StatefulSet", "ReplicaSet", "ReplicationController", "DaemonSet", "Job"),
        "spec.template.spec",
    ),
    "CronJob": "spec.jobTemplate.spec.template.spec",
}
# These start no pod, but describe those of the objects that refer to them.
TEMPLATE_KINDS = ("*ServingRuntime", "*TrainingRuntime", "*Template", "LLMInferenceServiceConfig", "Task")

# For each kind, the parts that multiply the pods below them, by a pattern for their path.
_RULES: dict[str, dict[str, Callable[[Part], int]]] = {
    "Pod DaemonSet Notebook AppWrapper": {},
    "Deployment StatefulSet ReplicaSet ReplicationController Rollout DeploymentConfig": {"spec": _replicas},
    "Job": {"spec": _job_pods, "spec.tasks": _replicas},  # Volcano's Job has tasks
    "CronJob": {"spec.jobTemplate.spec": _job_pods, "spec.jobTemplate.spec.tasks": _replicas},
    "JobSet": {"spec.replicatedJobs": _replicas, "spec.replicatedJobs.template.spec": _job_pods},
    "LeaderWorkerSet": {"spec": _replicas, "*.workerTemplate": _set_workers},
    "RayCluster RayJob RayService RayCronJob": {"*.workerGroupSpecs": _ray_workers},
    "PyTorchJob TFJob MPIJob XGBoostJob PaddleJob JAXJob MXJob": {"spec.*ReplicaSpecs.*": _replicas},
    "TrainJob": {"spec.trainer": lambda trainer: read_count(trainer.table, "numNodes")},
    "InferenceService": {
        "spec.*": lambda component: max(1, read_count(component.table, "minReplicas")),
        "spec.predictor.workerSpec": _kserve_workers,
    },
    "LLMInferenceService": {
        **dict.fromkeys(("spec.template", "spec.prefill.template"), lambda leader: _replicas(leader.up)),
        **dict.fromkeys(("spec.worker", "spec.prefill.worker"), _llm_workers),
    },
    "Service Configuration": {"spec.template": _knative_pods},
    "Workflow CronWorkflow": {"*.templates": _argo_pods},
    "SparkApplication ScheduledSparkApplication": {"*.executor": lambda e: read_count(e.table, "instances")},
}
KINDS = {kind: rules for kinds, rules in _RULES.items() for kind in kinds.split()}

_USUAL_COUNT_KEYS = (
    "replicas",
    "replicaCount",
    "parallelism",
    "instances",
    "count",
    "parallelTrialCount",
    "minReplicas",
)
_CEILING_KEYS = ("maxReplicas", "autoscaling.knative.dev/max-scale", "autoscaling.knative.dev/maxScale")


def count_pods(pod: Part) -> Count:
    """How many of this pod run at once. An object in another, such as Katib's trial, has its own rules."""
    parts, pods = pod.lineage(), 1
    doubts = [doubt for part in parts for doubt in _doubts(part)]
    for part in parts:
        for pattern, rule in KINDS.get(part.kind, {}).items():
            if _matches(part.path, pattern):
                pods *= rule(part)
    if foreign := [part for part in parts if part.kind not in KINDS]:
        guess, factor = "takes it once", 1
        for part, key in itertools.product(foreign, reversed(_USUAL_COUNT_KEYS)):  # the innermost wins
            if (number := whole_number(part.table.get(key))) is not None and 0 <= number < 1 << 31:
                guess, factor = f"goes by its {key}", number
        pods *= factor
        doubts.append(f"vgpu does not know how the kind {foreign[-1].kind} counts pods, and {guess}")
    return Count(pods, doubts)


def _matches(path: tuple[str, ...], pattern: str) -> bool:
    """A leading `*.` stands for any number of keys, and any other `*` for a part of one."""
    keys = pattern.removeprefix("*.").split(".")
    tail = path[-len(keys) :] if pattern.startswith("*.") else path
    return len(tail) == len(keys) and all(map(fnmatchcase, tail, keys))


def _doubts(part: Part) -> Iterator[str]:
    table, where = part.table, (part.kind, part.path[-1:])
    settings = table | within(part.table, "metadata", "annotations")
    least = max(whole_number(table.get(key)) or 0 for key in ("replicas", "minReplicas"))
    for key in _CEILING_KEYS:
        if (most := whole_number(settings.get(key)) or 0) > least:
            yield f"it may scale up, since {key} is {show(most)}"
    for key in (*_USUAL_COUNT_KEYS, "completions", "numNodes", "size"):
        if is_placeholder(table.get(key)):
            yield f"{key} is filled in only when it runs"
    if where == ("TrainJob", ("trainer",)) and "numNodes" not in table:
        yield "it has no numNodes, so its runtime decides"
    if where == ("InferenceService", ("predictor",)) and "workerSpec" in table:
        yield "KServe may divide the GPUs differently between the predictor and its workers"
    if part.kind.endswith("Workflow") and part.path[-1:] == ("templates",):
        yield "a workflow decides as it runs which steps overlap; the plan has all of them at once"
