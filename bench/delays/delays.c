// Preloaded into every process of a run, to slow its syncs and its loopback connections.
// SYNC_US and HOP_US are given to the compiler.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
// With this many chunks on their way, the sender is held back.
#define MAX_CHUNKS 1024

static int64_t now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000LL + now.tv_nsec / 1000;
}

static struct timespec span(int64_t us) {
    return (struct timespec){us / 1000000, us % 1000000 * 1000};
}

static void slow_sync(void) {
    struct timespec left = span(SYNC_US);
    while (SYNC_US && nanosleep(&left, &left) && errno == EINTR) {}
}

int fsync(int file) {
    slow_sync();
    return REAL(fsync)(file);
}

int fdatasync(int file) {
    slow_sync();
    return REAL(fdatasync)(file);
}

struct chunk {
    int64_t due_us;
    ssize_t size;
    char *bytes;
};

// One direction of a connection. The thread closes both descriptors, which are its own.
static void *carry(void *argument) {
    int from = ((int *)argument)[0], to = ((int *)argument)[1], open = 1;
    free(argument);
    struct chunk queue[MAX_CHUNKS];
    char buffer[1 << 16];
    size_t head = 0, tail = 0;
    while (open || head < tail) {
        struct chunk *next = &queue[head % MAX_CHUNKS];
        int64_t wait_us = head < tail ? next->due_us - now_us() : 0;
        if (head < tail && wait_us <= 0) {
            if (send(to, next->bytes, next->size, MSG_NOSIGNAL) < 0) open = 0;
            free(next->bytes);
            head++;
            continue;
        }
        struct pollfd readable = {open && tail - head < MAX_CHUNKS ? from : -1, POLLIN, 0};
        struct timespec wait = span(wait_us);
        if (ppoll(&readable, 1, head < tail ? &wait : NULL, NULL) <= 0) continue;
        ssize_t size = recv(from, buffer, sizeof buffer, 0);
        if (size <= 0) {
            open = 0;
            continue;
        }
        char *bytes = memcpy(malloc(size), buffer, size);
        queue[tail++ % MAX_CHUNKS] = (struct chunk){now_us() + HOP_US, size, bytes};
    }
    shutdown(to, SHUT_WR);
    close(from);
    close(to);
    return NULL;
}

static void start_carrying(int from, int to) {
    int on = 1, *ends = malloc(2 * sizeof *ends);
    setsockopt(to, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    ends[0] = fcntl(from, F_DUPFD_CLOEXEC, 0);
    ends[1] = fcntl(to, F_DUPFD_CLOEXEC, 0);
    // The program's signals are for its own threads.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    if (pthread_create(&thread, NULL, carry, ends)) abort();
    pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static int is_loopback_tcp(int descriptor, const struct sockaddr *address) {
    int type = 0;
    socklen_t size = sizeof type;
    getsockopt(descriptor, SOL_SOCKET, SO_TYPE, &type, &size);
    if (type != SOCK_STREAM) return 0;
    if (address->sa_family == AF_INET)
        return ntohl(((struct sockaddr_in *)address)->sin_addr.s_addr) >> 24 == 127;
    if (address->sa_family != AF_INET6) return 0;
    const struct in6_addr *host = &((struct sockaddr_in6 *)address)->sin6_addr;
    return IN6_IS_ADDR_LOOPBACK(host) || (IN6_IS_ADDR_V4MAPPED(host) && host->s6_addr[12] == 127);
}

// Connects the caller to two threads of its own process, which pass the bytes on, late.
int connect(int descriptor, const struct sockaddr *address, socklen_t size) {
    if (!HOP_US || !is_loopback_tcp(descriptor, address))
        return REAL(connect)(descriptor, address, size);
    int far = socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (REAL(connect)(far, address, size)) {
        int cause = errno;
        close(far);
        errno = cause;
        return -1;
    }
    // Both families keep the port in the same place.
    struct sockaddr_storage storage;
    struct sockaddr *relay = memcpy(&storage, address, size);
    ((struct sockaddr_in *)relay)->sin_port = 0;
    int listener = socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (bind(listener, relay, size) || listen(listener, 1) || getsockname(listener, relay, &size))
        abort();
    int result = REAL(connect)(descriptor, relay, size), cause = errno;
    if (!result || cause == EINPROGRESS) {
        int near;
        while ((near = accept4(listener, NULL, NULL, SOCK_CLOEXEC)) < 0)
            if (errno != EINTR) abort();
        start_carrying(near, far);
        start_carrying(far, near);
        close(near);
    }
    close(listener);
    close(far);
    errno = cause;
    return result;
}
