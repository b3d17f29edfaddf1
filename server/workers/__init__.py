"""Remote workers: processes that run models' instances for one or more front ends.

A front end is a server with a worker port. It keeps the queues and does the scheduling. A worker
dials it, offers its models, and then runs the batches that it is sent. `frontend` and `worker` are
the two ends, and `protocol` is the link between them.
"""
