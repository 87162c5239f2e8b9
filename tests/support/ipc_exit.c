/* Preloaded into a process that exports an IPC handle and then exits, to keep ROCr from crashing there by chance.
 *
 * ROCr serves dma-buf IPC handles from a thread. At exit it connects to that thread to stop it, and deletes its state
 * without waiting. If the thread is late, it then frees part of that state a second time. So the thread ends here, as
 * soon as its own process connects. The rest of the runtime's shutdown is unchanged. See "Sharing" in docs/memory.md. */
#define _GNU_SOURCE
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int accept(int listener, struct sockaddr *address, socklen_t *address_bytes)
{
    int connection = accept4(listener, address, address_bytes, 0);
    struct ucred peer;
    socklen_t peer_bytes = sizeof peer;
    /* Not pthread_exit, which would unwind through ROCr while the process exits. */
    if (connection >= 0 && getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &peer_bytes) == 0 &&
        peer.pid == getpid())
        syscall(SYS_exit, 0);
    return connection;
}
