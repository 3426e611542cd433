"""From a laptop: ssh sends the files, and runs the same hpcdl on the cluster.

    laptop    route -> call -> ssh        sending, fetching, tunnel, installing
    cluster   start.sh -> serving         mirror, receipts, offering

The laptop's modules use nothing that only Linux has.
"""
