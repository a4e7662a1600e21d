"""The server process: sockets, signals, workers, reloading and the admin port.

`lifecycle.serve` drives an *engine*, which answers customers. That is a Worker in this process, or a Supervisor with a
Worker in each of its child processes.
"""
