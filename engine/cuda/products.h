// Chooses the kernel for each matrix product.
#pragma once

#include "engine/cuda/kernels.h"

// How many splits of its columns, up to `most`, let a dense product with so many rows fill the card.
int product_splits(const Queue *queue, const Matrix *matrix, int rows, int most);
// The size of tile for experts that get so many slots in all.
int expert_tile_tokens(const Queue *queue, const Matrix *up, const Matrix *down, int experts, int slots);
// The products run side by side, in as few launches as they allow.
void launch_products(const Queue *queue, const ProductSet *set);
