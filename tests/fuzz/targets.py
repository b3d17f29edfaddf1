from tests.fuzz import files, grpc, http, links, talk

TARGETS = http.TARGETS | grpc.TARGETS | links.TARGETS | talk.TARGETS | files.TARGETS
