/* embtier import. */
#include "commands.h"

int import_main(int argc, char **argv)
{
    (void)argc, (void)argv;
    return cli_fail("this command is not built yet");
}
