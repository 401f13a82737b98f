_target_: multiprocessing.get_context
method: null  # the platform's
