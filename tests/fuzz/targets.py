from tests.fuzz import files, grpc, http, links

TARGETS = http.TARGETS | grpc.TARGETS | links.TARGETS | files.TARGETS
