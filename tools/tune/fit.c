#include "tune/cases.h"
int fit_rates(const struct cases *cases)
{
    return !cases;
}
