"""What the POSIX and GDS backends share: threads that read files through NIXL without the GIL.

Through NIXL's Python bindings, each step of a read takes the GIL back, which beside a busy training
thread is a wait of 5 ms. So these threads run a compiled loop that calls NIXL's C API.

capi      one read, through that API
queue     the jobs that wait, and the loop that serves them
readers   the threads, and their Python side: set-up, and finding out why a read failed
status    looking files up, and naming what is wrong with one
"""
