// The coordinator's services, loaded from the .proto files at run time.
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const definitions = protoLoader.loadSync("txcoord/v1/participant.proto", {
  includeDirs: [fileURLToPath(new URL("../../proto", import.meta.url))],
  defaults: true,
  enums: String,
  longs: String,
  oneofs: true,
});
const services = grpc.loadPackageDefinition(definitions).txcoord.v1;

export function connect(service) {
  const address = process.env.TXCOORD_ADDRESS || "127.0.0.1:7420";
  return new services[service](address, grpc.credentials.createInsecure(), {
    "grpc.enable_retries": 0,
    "grpc.enable_http_proxy": 0,
    "grpc.use_local_subchannel_pool": 1,
    // Without these a frozen coordinator is never noticed.
    "grpc.keepalive_time_ms": 2000,
    "grpc.keepalive_timeout_ms": 4000,
  });
}

export function metadata() {
  const result = new grpc.Metadata();
  const token = process.env.TXCOORD_TOKEN?.trim();
  if (token) result.set("authorization", `Bearer ${token}`);
  return result;
}

const errorInfo = protoLoader.loadSync(fileURLToPath(new URL("status.proto", import.meta.url)));

// The coordinator's own reason for a failed call. Without one, the call's result is in doubt.
export function reasonOf(error) {
  const [status] = error.metadata?.get("grpc-status-details-bin") ?? [];
  const details = status ? errorInfo["google.rpc.Status"].deserialize(status).details : [];
  return (details ?? [])
    .filter((detail) => detail.typeUrl.endsWith("/google.rpc.ErrorInfo"))
    .map((detail) => errorInfo["google.rpc.ErrorInfo"].deserialize(detail.value))
    .find((info) => info.domain === "txcoord");
}
