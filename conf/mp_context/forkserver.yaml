_target_: multiprocessing.get_context
method: forkserver
