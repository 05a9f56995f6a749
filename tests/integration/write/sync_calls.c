/* Preloaded into a program, this prints the calls that sync files and that publish them. */
#define _GNU_SOURCE
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

int fsync(int descriptor) {
    char link[64], path[4096] = {0};
    int result = syscall(SYS_fsync, descriptor);
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (result == 0 && readlink(link, path, sizeof path - 1) > 0)
        dprintf(STDOUT_FILENO, "synced %s\n", path);
    return result;
}

int linkat(int from_folder, const char *from, int to_folder, const char *to, int flags) {
    dprintf(STDOUT_FILENO, "publishing %s\n", from);
    return syscall(SYS_linkat, from_folder, from, to_folder, to, flags);
}
