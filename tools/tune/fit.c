// A pattern search over the logarithms of the rates that the table has, from their present values.
#include <math.h>
#include <string.h>

#include "command/command.h"
#include "tune/cases.h"

enum { RATES = sizeof(struct mc_rates) / sizeof(double), ROUNDS = 30 };

union rates {
    struct mc_rates classes[MC_COST_CLASSES];
    double numbers[MC_COST_CLASSES][RATES];
};

// The expected regret of a slightly random choice, plus the errors of the better plans' times.
// Experts were timed within their layer, so only the differences between their plans are known.
static double case_loss(const struct timed_case *timed)
{
    const struct timed_plan *plans = timed->plans;
    double weights = 0, offset = 0, least = INFINITY, weight[timed->count];
    for (int i = 0; i < timed->count; i++) {
        const double behind = (plans[i].us / timed->best_us - 1) / 0.12;
        weights += weight[i] = (plans[i].plain_us > 0) / (1 + behind * behind);
        offset += weight[i] * (plans[i].us - plans[i].predicted_us);
        least = fmin(least, plans[i].predicted_us);
    }
    offset = timed->problem.kind == MC_DENSE ? 0 : fmax(offset / weights, 0);
    double chances = 0, regret = 0, mean = 0, square = 0;
    for (int i = 0; i < timed->count; i++) {
        const double error = log((plans[i].predicted_us + offset) / plans[i].us);
        const double chance = exp((least - plans[i].predicted_us) / (least + offset) / 0.005);
        const double behind = plans[i].us / timed->best_us - 1;
        chances += chance;
        regret += chance * behind * (1 + 8 * behind);
        mean += weight[i] * error / weights;
        square += weight[i] * error * error / weights;
    }
    // A model makes far more calls at decode than with any batch.
    const double stake = timed->tokens > 1 ? 1 : timed->in_step ? 8 : 2;
    return stake * regret / chances + 3 * (square - mean * mean) + mean * mean / 2;
}

// A rate that the survey says little about stays near its value.
static double total_loss(const struct cases *cases, const union rates *rates)
{
    struct mc_rates table[MC_COST_CLASSES];
    mc_inherit_rates(rates->classes, table);
    double sum = 0;
#pragma omp parallel for reduction(+ : sum) schedule(dynamic)
    for (int i = 0; i < cases->count; i++) {
        predict_case(&cases->all[i], table);
        sum += case_loss(&cases->all[i]);
    }
    for (int i = 0; i < MC_COST_CLASSES * RATES; i++) {
        const double before = ((const double *)&mc_fitted_rates[i / RATES])[i % RATES];
        sum += before ? 0.1 * pow(log(rates->numbers[i / RATES][i % RATES] / before), 2) : 0;
    }
    return sum / cases->count;
}

static void print_rates(const union rates *rates)
{
#define CLASS_NAME(name, parent) #name,
#define RATE_NAME(name) #name,
    static const char *const classes[] = {MC_EACH_COST_CLASS(CLASS_NAME)};
    static const char *const names[] = {MC_EACH_RATE(RATE_NAME)};
    puts("// Fitted to the timings in tools/tune/survey.csv; see docs/performance.md.\n"
         "#include \"gemm/cost_table.h\"\n\n// clang-format off\n"
         "const struct mc_rates mc_fitted_rates[MC_COST_CLASSES] = {");
    for (int i = 0; i < MC_COST_CLASSES; i++) {
        printf("    [MC_COST_%s] = {", classes[i]);
        for (int j = 0, printed = 0; j < RATES; j++)
            if (rates->numbers[i][j])
                printf("%s.%s = %.4g,", printed++ % 3 ? " " : "\n        ", names[j],
                       rates->numbers[i][j]);
        puts("\n    },");
    }
    puts("};\n// clang-format on");
}

int fit_rates(const struct cases *cases)
{
    union rates rates, steps = {0};
    memcpy(rates.classes, mc_fitted_rates, sizeof rates);
    double loss = total_loss(cases, &rates);
    complain("the loss was %.5f", loss);
    for (int i = 0; i < ROUNDS * MC_COST_CLASSES * RATES; i++) {
        double *rate = &rates.numbers[i / RATES % MC_COST_CLASSES][i % RATES];
        double *step = &steps.numbers[i / RATES % MC_COST_CLASSES][i % RATES];
        const double before = *rate;
        if (!before)
            continue;
        progress("round %d of %d: loss %.5f", i / (MC_COST_CLASSES * RATES) + 1, ROUNDS, loss);
        *step = *step ? *step : 0.2;
        *rate *= exp(*step);
        const double tried = total_loss(cases, &rates);
        *rate = tried < loss ? *rate : before;
        *step *= tried < loss ? 1.5 : -0.7;
        loss = fmin(loss, tried);
    }
    progress_clear();
    complain("it is now %.5f", loss);
    print_rates(&rates);
    return EXIT_OK;
}
