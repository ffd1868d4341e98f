/* The flags of `bulkhead serve`. A target's first part says where its value goes:
 *
 *   broker, gateway   that part of the configuration (ipc/launch.h)
 *   process           to `bulkhead serve` itself, before it becomes the broker
 *   catalog           into the search for models
 *   model, settings   a model, and its settings
 *   defaults          its settings' `defaults`, unless null
 *   input             into values that several flags decide together
 *
 * The first four concern the whole server; the others can differ between a preset's sections. */
#pragma once

#include "tools/command/flags/arguments.h"

extern const struct bh_flag_table bh_model_flags;
extern const struct bh_flag_table bh_device_flags;
extern const struct bh_flag_table bh_memory_flags;
extern const struct bh_flag_table bh_embedding_flags;
extern const struct bh_flag_table bh_picture_flags;
extern const struct bh_flag_table bh_rope_flags;
extern const struct bh_flag_table bh_chat_flags;
extern const struct bh_flag_table bh_sampling_flags;
extern const struct bh_flag_table bh_speculation_flags;
extern const struct bh_flag_table bh_network_flags;
extern const struct bh_flag_table bh_supervision_flags;
extern const struct bh_flag_table bh_catalog_flags;
extern const struct bh_flag_table bh_noted_flags;
extern const struct bh_flag_table bh_refused_flags;

/* All of those, followed by NULL. */
extern const struct bh_flag_table *const bh_serve_tables[];
extern const struct bh_syntax bh_serve_syntax;
