/* The puppet with host commands only. */
#include "puppet.h"

int main(void)
{
    return puppet_main(NULL);
}
