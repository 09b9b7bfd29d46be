/* embtier export. */
#include "commands.h"

int export_main(int argc, char **argv)
{
    (void)argc, (void)argv;
    return cli_fail("this command is not built yet");
}
