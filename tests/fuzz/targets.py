from tests.fuzz import files, grpc, http, links, worker_messages

TARGETS = http.TARGETS | grpc.TARGETS | links.TARGETS | worker_messages.TARGETS | files.TARGETS
