"""The generated stubs are in git, so that installing vgpu needs no protoc."""

from __future__ import annotations

import importlib
import subprocess
import sys

import pytest

from support import CHECKOUT, need_module


@pytest.mark.parametrize("driver", ["deviceplugin", "dra"])
def test_the_stubs_match_api_proto(tmp_path, driver):
    need_module("grpc_tools")
    from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

    descriptor = importlib.import_module(f"vgpu.kubernetes.{driver}.api_pb2").DESCRIPTOR
    output = tmp_path / "described"
    options = [f"-I{CHECKOUT / 'pyhooks'}", f"--descriptor_set_out={output}"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, descriptor.name], check=True)
    (described,) = FileDescriptorSet.FromString(output.read_bytes()).file
    for message in described.message_type:
        for field in [*message.field, *(field for inner in message.nested_type for field in inner.field)]:
            field.ClearField("json_name")  # protoc leaves it out of stubs
    assert described == FileDescriptorProto.FromString(descriptor.serialized_pb)
