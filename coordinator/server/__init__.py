"""The daemon's gRPC and HTTP servers, and who may use them."""
