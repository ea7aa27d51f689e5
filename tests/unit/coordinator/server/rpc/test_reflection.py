"""A client with no .proto files and no generated code, as grpcurl is."""

import asyncio

import grpc
from google.protobuf import descriptor_pool, json_format, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)


def transact_by_reflection(address, request):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        pool = descriptor_pool.DescriptorPool(database)
        services = {name: pool.FindServiceByName(name) for name in database.get_services()}
        method = services["txcoord.v1.Coordinator"].methods_by_name["Transact"]
        message = json_format.ParseDict(
            request, message_factory.GetMessageClass(method.input_type)()
        )
        reply = channel.unary_unary("/txcoord.v1.Coordinator/Transact")(message.SerializeToString())
        decoded = message_factory.GetMessageClass(method.output_type).FromString(reply)
        return json_format.MessageToDict(decoded, preserving_proto_field_name=True)


async def test_a_client_that_knows_only_reflection_commits_a_transfer(world, a, api):
    calls = [
        {"participant": "a", "method": "add", "arguments_json": '{"amount": -10}'},
        {"participant": "b", "method": "add", "arguments_json": '{"amount": 10}'},
    ]
    request = {"calls": calls, "operation_id": "order-17"}
    reply = await asyncio.to_thread(transact_by_reflection, world.address, request)
    assert reply["results_json"] == ["-10", "10"]
    assert await api.outcome(transaction_id=reply["transaction_id"]) == "COMMITTED"
    assert await api.values() == [-10, 10]
