/* Each command takes its arguments, ending in NULL, and returns the program's exit status. */
#ifndef CATTN_CLI_COMMANDS_H
#define CATTN_CLI_COMMANDS_H

int info_command(char **arguments);
int check_command(char **arguments);
int bench_command(char **arguments);
int traffic_command(char **arguments);

#endif
