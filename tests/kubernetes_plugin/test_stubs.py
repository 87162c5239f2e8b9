"""The generated stubs are in git, so that installing vgpu needs no protoc."""

from __future__ import annotations

import subprocess
import sys

from support import CHECKOUT, need_module


def test_the_stubs_match_api_proto(tmp_path):
    need_module("grpc_tools")
    from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

    from vgpu.kubernetes.deviceplugin.api_pb2 import DESCRIPTOR

    output = tmp_path / "described"
    options = [f"-I{CHECKOUT / 'pyhooks'}", f"--descriptor_set_out={output}"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, DESCRIPTOR.name], check=True)
    (described,) = FileDescriptorSet.FromString(output.read_bytes()).file
    for message in described.message_type:
        for field in [*message.field, *(field for inner in message.nested_type for field in inner.field)]:
            field.ClearField("json_name")  # protoc leaves it out of stubs
    assert described == FileDescriptorProto.FromString(DESCRIPTOR.serialized_pb)
