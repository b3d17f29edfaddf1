"""Remote workers: the front end's port for them, the ways to be one, and how the two meet.

    front end    `listener` admits workers, and gives each a `downlink`; `registry` has their models
    worker       `dialer` keeps an `connection` to each front end; `catalog` has its models
    repository   `command` is `tercet worker`, with `loader` and `startup_calls`
    program      `program` is `tercet.Worker`, with `handler`, `calls`, `values` and `loops`
    both ends    `settings`, and `discovery` for etcd
    Dynamo       `dynamo*`, which use Dynamo's transport in place of the link

The link itself is in `tercet.model_repo.remote`.
"""
