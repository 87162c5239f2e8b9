/* dial SOCKET COMMAND...: runs the command with a connection to the test as its standard input. */
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    if (argc < 3)
        return 2;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    (void)snprintf(address.sun_path, sizeof address.sun_path, "%s", argv[1]);
    int channel = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    char go = 0;
    /* The test asks for credentials first, or the greeting would carry no PID. */
    if (connect(channel, (struct sockaddr *)&address, sizeof address) == 0 && read(channel, &go, 1) == 1 &&
        dup2(channel, 0) == 0)
        execvp(argv[2], argv + 2);
    perror("dial");
    return 1;
}
