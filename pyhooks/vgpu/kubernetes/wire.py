"""The messages of the kubelet's device plugin API (v1beta1), with only the fields that we use."""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

VERSION = "v1beta1"
PLUGIN_SERVICE = f"{VERSION}.DevicePlugin"
REGISTER_METHOD = f"/{VERSION}.Registration/Register"
KUBELET_SOCKET = "kubelet.sock"

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {"bool": _Field.TYPE_BOOL, "int": _Field.TYPE_INT32, "str": _Field.TYPE_STRING}

# Fields are numbered from 1, and a star repeats one. On the wire a map is a list of pairs.
_MESSAGES = {
    "Empty": {},
    "Options": {"pre_start_required": "bool", "get_preferred_allocation_available": "bool"},
    "RegisterRequest": {"version": "str", "endpoint": "str", "resource_name": "str", "options": "Options"},
    "NumaNode": {"id": "int"},
    "Topology": {"nodes": "*NumaNode"},
    "Device": {"id": "str", "health": "str", "topology": "Topology"},
    "DeviceList": {"devices": "*Device"},
    "DeviceIds": {"ids": "*str"},
    "DeviceIdsList": {"containers": "*DeviceIds"},
    "Choice": {"available": "*str", "required": "*str", "size": "int"},
    "ChoiceList": {"containers": "*Choice"},
    "Pair": {"key": "str", "value": "str"},
    "Mount": {"container_path": "str", "host_path": "str", "read_only": "bool"},
    "DeviceNode": {"container_path": "str", "host_path": "str", "permissions": "str"},
    "Answer": {"variables": "*Pair", "mounts": "*Mount", "devices": "*DeviceNode", "annotations": "*Pair"},
    "AnswerList": {"containers": "*Answer"},
}


def _declare() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="vgpu-device-plugin", syntax="proto3")
    for name, fields in _MESSAGES.items():
        declared = file.message_type.add(name=name)
        for number, (field_name, spelling) in enumerate(fields.items(), 1):
            kind = spelling.removeprefix("*")
            declared.field.add(
                name=field_name,
                number=number,
                label=_Field.LABEL_OPTIONAL if kind == spelling else _Field.LABEL_REPEATED,
                type=_SCALARS.get(kind, _Field.TYPE_MESSAGE),
                type_name=None if kind in _SCALARS else f".{kind}",
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _MESSAGES}


# All are made at once and kept: protobuf 4 crashes on a message whose class was collected.
_CLASSES = _declare()


def message(name: str) -> Any:
    """The class of a message."""
    return _CLASSES[name]


def encode(value: Any) -> bytes:
    return bytes(value.SerializeToString())
