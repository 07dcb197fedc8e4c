/* Stands in for zig.exe, which does not run under Wine 8, by having the host's Zig cross-compile.
   Wine can start a program of the host, but cannot wait for it, so the status comes in a file. */
#include <stdio.h>
#include <string.h>
#include <windows.h>

int main(int argc, char **argv) {
    char command[32768], path[MAX_PATH];
    int length = sprintf(command, "sh \"%s\"", getenv("HOST_ZIG_SCRIPT")), status = 1;
    for (int i = 2; i < argc; i++) { /* after "cc" */
        if (!strcmp(argv[i - 1], "-o"))
            sprintf(path, "%s.status", argv[i]);
        length += sprintf(command + length, " \"%s\"", argv[i]);
    }
    STARTUPINFOA startup = {sizeof startup};
    PROCESS_INFORMATION process;
    if (!CreateProcessA("Z:\\bin\\sh", command, NULL, NULL, TRUE, 0, NULL, NULL, &startup, &process))
        return 1;
    FILE *file;
    while (!(file = fopen(path, "r")))
        Sleep(20);
    fscanf(file, "%d", &status);
    for (int letter; (letter = fgetc(file)) != EOF;)
        putchar(letter);
    return status;
}
