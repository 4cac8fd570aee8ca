// Changes to a materialised seeded model that give it what trained ones have and seeded ones lack.
#pragma once

#include "engine/model/model.h"

// Every block and sub-block of a quantised matrix gets a scale of its own.
void weights_vary_scales(Model *model);
// From Q8_0, tensors that share an input get different types, and then scales of their own.
void weights_mix_types(Model *model);

// These need the mix of types of seeded:35b.
void weights_add_loud_channels(Model *model);    // three residual channels are 100 times the rest
void weights_add_huge_activations(Model *model); // inputs of down projections pass 65,504
void weights_add_sharp_attention(Model *model);  // scores pass 100
void weights_add_extreme_decay(Model *model);    // GDN heads whose g is near 0, or below -50
