/* Reads a model's settings and tensors for the plan. Keys are given without the architecture's
 * prefix, and tensors without "blk.N.". Errors go to the builder; after one, every function here
 * still returns something harmless. */
#pragma once

#include "engine/format/source.h"
#include "engine/models/embedding.h"
#include "engine/models/overrides.h"
#include "engine/plan/builder.h"

enum {
    BH_NO_LAYER = -1
};

struct bh_model {
    struct bh_builder *builder;
    const struct bh_source *source;
    const char *architecture;
    struct bh_rope_overrides rope_overrides;
    bool *tensors_used;

    int layer; /* whose tensors and settings are read; BH_NO_LAYER outside the layers */
    size_t layer_count;
    size_t width;
    size_t trained_context;
    size_t context;
    bool has_window; /* a layer so far has one, even if it spans the context */
    float epsilon;
    float usual_logit_cap; /* for a file that names none */
    const struct bh_matrix *embeddings;
    bool generates;
    struct bh_embedding_facts embedding; /* its pooling is BH_POOLING_OF_MODEL if it gives none */
};

/* Where a setting is an array, it has an element for each layer. */
size_t bh_model_size(struct bh_model *model, const char *key);                     /* at least 1 */
size_t bh_model_size_or(struct bh_model *model, const char *key, size_t fallback); /* may be 0 */
float bh_model_real_or(struct bh_model *model, const char *key, float fallback);
/* NULL if it is missing. */
const struct bh_meta *bh_model_setting(struct bh_model *model, const char *key);

bool bh_model_has_tensor(struct bh_model *model, const char *name);
/* Whether a matrix of this name is multiplied by NAME.scale as it is packed. */
bool bh_model_takes_factors(struct bh_model *model, const char *name);
/* For sizes that no setting gives reliably. */
size_t bh_model_tensor_size(struct bh_model *model, const char *name, int dimension);
/* Passes over the tensors whose names start so. Any other that goes unread is an error. */
void bh_model_skip_tensors(struct bh_model *model, const char *prefix);
void bh_model_require_all_tensors_used(struct bh_model *model);

/* NAME.weight, with NAME.bias if the file has that. */
struct bh_matrix *bh_model_matrix(struct bh_model *model, const char *name, size_t columns,
                                  size_t rows);
struct bh_matrix *bh_model_matrices(struct bh_model *model, const char *name, size_t columns,
                                    size_t rows, size_t count);
/* NAME.weight alone. */
struct bh_matrix *bh_model_unbiased_matrix(struct bh_model *model, const char *name, size_t columns,
                                           size_t rows);
/* NAME_exps.weight, or else a tensor for each expert: NAME.0.weight and so on. */
struct bh_matrix *bh_model_experts(struct bh_model *model, const char *name, size_t columns,
                                   size_t rows, size_t count);
/* Some rows of each part of a fused matrix. */
struct bh_matrix *bh_model_matrix_rows(struct bh_model *model, const struct bh_matrix *fused,
                                       size_t first, size_t rows);

/* These take the tensor's whole name, and may give NULL once building has failed. */
const float *bh_model_vector(struct bh_model *model, const char *name, size_t width);
const float *bh_model_vector_or_null(struct bh_model *model, const char *name, size_t width);
/* A small matrix as floats, [columns][rows]. */
const float *bh_model_transposed(struct bh_model *model, const char *name, size_t columns,
                                 size_t rows);

/* An RMS norm with NAME.weight. */
struct bh_norm bh_model_rms(struct bh_model *model, const char *name, size_t width);
/* A layer norm with NAME.weight, and NAME.bias if the file has that. */
struct bh_norm bh_model_layer_norm(struct bh_model *model, const char *name, size_t width);
