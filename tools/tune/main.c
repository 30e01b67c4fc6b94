#include <string.h>

#include "command/command.h"
#include "tune/cases.h"

static int report_regret(const struct cases *cases)
{
    const struct regret regret = measure_regret(cases, stdout);
    complain("%d cases: median %.3f, 95th percentile %.3f, worst %.3f", cases->count, regret.median,
             regret.percentile_95, regret.worst);
    return EXIT_OK;
}

int main(int argc, char **argv)
{
    const bool confined = argc > 2 && !strcmp(argv[2], "--multiprocessors");
    const int file = confined ? 4 : 2;
    if (argc > file + 1 && !strcmp(argv[1], "survey")) {
        int64_t multiprocessors = 0;
        if (confined && parse_count(argv[2], argv[3], 1024, &multiprocessors))
            return EXIT_USAGE;
        return survey_plans(argv[file], (int)multiprocessors, argc - file, argv + file);
    }
    const bool fits = argc == 3 && !strcmp(argv[1], "fit");
    if (!fits && (argc != 3 || strcmp(argv[1], "regret") != 0)) {
        fputs(
            "Checks and fits the cost model.\n\n"
            "usage: mircuda-tune survey [--multiprocessors N] FILE ARGUMENTS\n"
            "                                           Time a `mircuda bench`'s plans into FILE.\n"
            "       mircuda-tune regret FILE            Compare the model's choices with the "
            "best.\n"
            "       mircuda-tune fit FILE               Print a better lib/gemm/cost_table.c.\n",
            stderr);
        return EXIT_USAGE;
    }
    struct cases cases;
    int status = read_cases(argv[2], &cases);
    if (!status)
        status = fits ? fit_rates(&cases) : report_regret(&cases);
    free_cases(&cases);
    return status;
}
