#include <string.h>

#include "command/command.h"
#include "tune/samples.h"

int main(int argc, char **argv)
{
    if (argc > 3 && !strcmp(argv[1], "survey"))
        return survey_plans(argv[2], argc - 2, argv + 2);
    if (argc == 3 && !strcmp(argv[1], "regret"))
        return report_regret(argv[2]);
    if (argc == 3 && !strcmp(argv[1], "fit"))
        return fit_rates(argv[2]);
    fputs("Holds the cost model to account.\n\n"
          "usage: mircuda-plans survey FILE ARGUMENTS  Time the plans of a `mircuda bench`, into "
          "FILE.\n"
          "       mircuda-plans regret FILE            Compare the model's choices with the best.\n"
          "       mircuda-plans fit FILE               Print a better lib/gemm/cost_table.c.\n",
          stderr);
    return EXIT_USAGE;
}
