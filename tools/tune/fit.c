// A pattern search over the logarithms of the rates, from the present ones on.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "command/command.h"
#include "reference/elements.h"
#include "reference/random.h"
#include "tune/cases.h"

enum { RATES = sizeof(struct mc_rates) / sizeof(double), ROUNDS = 25, HOPS = 12 };

union rates {
    struct mc_rates families[MC_FAMILIES];
    double numbers[MC_FAMILIES][RATES];
};

struct search {
    struct cases cases;
    double *losses; // by case
    union rates start, now, k_tiles;
    double loss;
};

// The expected regret of a slightly random choice, plus the errors of the better plans' times.
// Experts were timed within their layer, so only the differences between their plans are known.
static double case_loss(const struct timed_case *timed)
{
    const struct timed_plan *plans = timed->plans;
    double weights = 0, offset = 0, least = INFINITY, weight[timed->count];
    for (int i = 0; i < timed->count; i++) {
        const double behind = (plans[i].us / timed->best_us - 1) / 0.2;
        weights += weight[i] = 1 / (1 + behind * behind);
        offset += weight[i] * (plans[i].us - plans[i].predicted_us);
        least = fmin(least, plans[i].predicted_us);
    }
    offset = plans->sample.problem.kind == MC_DENSE ? 0 : fmax(offset / weights, 0);
    double chances = 0, regret = 0, mean = 0, square = 0;
    for (int i = 0; i < timed->count; i++) {
        const double error = log((plans[i].predicted_us + offset) / plans[i].us);
        const double chance = exp((1 - plans[i].predicted_us / least) / 0.015);
        const double behind = plans[i].us / timed->best_us - 1;
        chances += chance;
        regret += chance * behind * (1 + 5 * behind);
        mean += weight[i] * error / weights;
        square += weight[i] * error * error / weights;
    }
    // A model makes far more calls at decode than with any batch.
    const double stake = plans->sample.tokens == 1            ? 12
                         : plans->sample.tokens <= MMA_TOKENS ? 4
                                                              : 2;
    // And it spends most of its time in its largest layers.
    const double size = fmin(1 + least / 30, 4);
    return stake * size * regret / chances + 4 * (square - mean * mean) + mean * mean;
}

// A rate that the survey says nothing about stays where it is.
static double total_loss(const struct search *search, const union rates *rates,
                         enum mc_family changed)
{
    double sum = 0, drift = 0;
    for (int i = 0; i < search->cases.count; i++) {
        if (predict_case(&search->cases.all[i], rates->families, changed))
            search->losses[i] = case_loss(&search->cases.all[i]);
        sum += search->losses[i];
    }
    for (int family = 0; family < MC_FAMILIES; family++)
        for (int i = 0; i < RATES; i++)
            drift += pow(log(rates->numbers[family][i] / search->start.numbers[family][i]), 2);
    return (sum + 0.003 * drift) / search->cases.count;
}

static bool take_if_better(struct search *search, const union rates *tried, enum mc_family family)
{
    const double loss = total_loss(search, tried, family);
    const bool better = loss < search->loss;
    if (better) {
        search->loss = loss;
        search->now = *tried;
    }
    return better;
}

static void improve_family(struct search *search, enum mc_family family)
{
    const union rates before = search->now;
    for (int i = 0; i < RATES; i++) {
        double *step = &search->k_tiles.numbers[family][i];
        bool better = false;
        for (int side = 0; side < 2 && !better; side++) {
            union rates tried = search->now;
            tried.numbers[family][i] *= exp(*step);
            better = take_if_better(search, &tried, family);
            *step *= better ? 1 : -1;
        }
        *step = copysign(fmin(fmax(fabs(*step) * (better ? 1.6 : 0.6), 0.01), 1), *step);
    }
    // Going on in the round's direction follows valleys that no single rate can.
    for (union rates tried = search->now;;) {
        for (int i = 0; i < RATES; i++)
            tried.numbers[family][i] *= tried.numbers[family][i] / before.numbers[family][i];
        if (!take_if_better(search, &tried, family))
            break;
    }
    total_loss(search, &search->now, family);
}

// From a random point about `spread` away, as the loss has many small hollows.
static void descend(struct search *search, enum mc_family family, double spread, int seed)
{
    const union rates best = search->now;
    const double least = search->loss;
    for (int i = 0; i < RATES; i++) {
        search->now.numbers[family][i] *= exp(spread * random_bell(random_bits(seed, i)));
        search->k_tiles.numbers[family][i] = 0.3;
    }
    search->loss = total_loss(search, &search->now, family);
    for (int round = 0; round < ROUNDS; round++)
        improve_family(search, family);
    if (!(search->loss < least)) {
        search->now = best;
        search->loss = total_loss(search, &best, family);
    }
}

static void print_rates(const struct mc_rates *families)
{
#define NAME_FAMILY(name) #name,
    static const char *const names[] = {MC_EACH_FAMILY(NAME_FAMILY)};
    puts("// Fitted to timings on an H100 by `mircuda-plans`; see docs/performance.md.\n"
         "#include \"ops/rates.h\"\n\n// clang-format off\n"
         "const struct mc_rates mc_fitted_rates[MC_FAMILIES] = {");
    for (int family = 0; family < MC_FAMILIES; family++) {
        int printed = 0;
        printf("    [%s] = {", names[family]);
#define PRINT_RATE(name)                                                                           \
    printf("%s." #name " = %.4g,", printed++ % 3 ? " " : "\n        ", families[family].name);
        MC_EACH_RATE(PRINT_RATE)
        puts("\n    },");
    }
    puts("};\n// clang-format on");
}

int fit_rates(const char *path)
{
    struct search search;
    if (read_cases(path, &search.cases))
        return EXIT_BAD_INPUT;
    search.losses = allocate(search.cases.count, sizeof *search.losses);
    memcpy(search.start.families, mc_fitted_rates, sizeof search.start);
    search.now = search.start;
    search.loss = total_loss(&search, &search.now, MC_FAMILIES);
    for (int hop = 0; hop < HOPS * MC_FAMILIES; hop++) {
        progress("search %d of %d: loss %.5f", hop + 1, HOPS * MC_FAMILIES, search.loss);
        descend(&search, hop % MC_FAMILIES, hop < MC_FAMILIES ? 0 : 0.5, hop);
    }
    progress_clear();
    complain("the loss is now %.5f", search.loss);
    print_rates(search.now.families);
    free(search.losses);
    free_cases(&search.cases);
    return EXIT_OK;
}
