#include "config.h"

#include <math.h>

enum { MAX_SETTING = 1 << 30, MAX_WIDTH = 1 << 20, MAX_LAYERS = 1 << 10 };
enum { SOFTMAX_GATING = 1, SIGMOID_GATING = 2 };
#define REQUIRED NAN

/* GGUF files call Mistral "llama", and DeepSeek-V3 "deepseek2". */
static const Architecture ARCHITECTURES[] = {
    {.name = "llama"},
    {"smollm3", .no_rope_period = 4},
    {"qwen2", .split_pairs = true},
    {"qwen3", .split_pairs = true, .head_norms = true},
    {"qwen3moe", .split_pairs = true, .head_norms = true, .routed = true, .normalise = true},
    {.name = "granite"},
    {"granitemoe", .routed = true, .normalise = true},
    {"phi3", .split_pairs = true, .fused = true, .partial_rope = true},
    {"gemma3", .split_pairs = true, .head_norms = true, .post_norms = true,
     .scaled_embeddings = true, .activation = GELU, .full_period = 6, .unscaled_head_layers = 62,
     .rope_scaling = "linear"},
    {"deepseek2", .latent = true, .routed = true, .rope_scaling = "yarn"},
    {"glm-dsa", .latent = true, .indexer = true, .routed = true, .sigmoid = true,
     .rope_scaling = "yarn"},
};

typedef struct {
    Gguf *gguf;
    const char *prefix;
} Settings;

static const GgufValue *lookup(Settings settings, const char *name) {
    char key[128];
    snprintf(key, sizeof key, "%s.%s", settings.prefix, name);
    return gguf_value(settings.gguf, key);
}

static double number(Settings settings, const char *name, double fallback, double low,
                     double high) {
    const GgufValue *value = lookup(settings, name);
    const char *path = settings.gguf->path, *prefix = settings.prefix;
    if (!value && isnan(fallback)) reject("%s lacks the setting %s.%s", path, prefix, name);
    if (value && value->kind != VALUE_NUMBER)
        reject("%s: the setting %s.%s is unsupported unless it is one number", path, prefix, name);
    double found = value ? value->number : fallback;
    if (!(found >= low && found <= high))
        reject("%s: the setting %s.%s = %g is unsupported: it must be from %g to %g", path, prefix,
               name, found, low, high);
    return found;
}

static int whole(Settings settings, const char *name, double fallback, int high) {
    return (int)number(settings, name, fallback, 1, high);
}

/* One that is 0 or absent in a model without the feature. */
static int optional(Settings settings, const char *name, int high) {
    return (int)number(settings, name, 0, 0, high);
}

static float positive(Settings settings, const char *name, double fallback) {
    return (float)number(settings, name, fallback, 1e-30, 1e30);
}

/* A setting that is harmless at one value only. */
static void expect(Settings settings, const char *name, double value) {
    number(settings, name, value, value, value);
}

static const Architecture *find_architecture(Gguf *gguf) {
    const GgufValue *name = gguf_value(gguf, "general.architecture");
    if (!name || name->kind != VALUE_TEXT) reject("%s names no architecture", gguf->path);
    for (size_t i = 0; i < COUNT_OF(ARCHITECTURES); i++)
        if (!strcmp(name->text, ARCHITECTURES[i].name)) return &ARCHITECTURES[i];
    char remedy[256] = "use a model of one of these:";
    for (size_t i = 0; i < COUNT_OF(ARCHITECTURES); i++)
        strcat(strcat(remedy, i ? ", " : " "), ARCHITECTURES[i].name);
    reject_with(remedy, "%s: the architecture '%.80s' is unsupported", gguf->path, name->text);
}

static void read_heads(Settings settings, Config *config) {
    const Architecture *architecture = config->architecture;
    AttentionShape *shape = &config->attention;
    int usual = config->dim / shape->heads;
    shape->kv_heads = whole(settings, "attention.head_count_kv", shape->heads, shape->heads);
    shape->head_dim = whole(settings, "attention.key_length", usual, MAX_HEAD_DIM);
    shape->value_dim = shape->head_dim;
    shape->rotary_dim = (int)number(settings, "rope.dimension_count", shape->head_dim,
                                    architecture->partial_rope ? 2 : shape->head_dim,
                                    shape->head_dim);
    int scaled_by = config->layers == architecture->unscaled_head_layers ? usual : shape->head_dim;
    shape->scale = positive(settings, "attention.scale", 1 / sqrt(scaled_by));
    expect(settings, "attention.value_length", shape->head_dim);
}

/* To the back end this is one key head, made of RoPE's part and the latent. */
static void read_latent_heads(Settings settings, Config *config) {
    AttentionShape *shape = &config->attention;
    shape->latent = true;
    shape->kv_heads = 1;
    shape->head_dim = whole(settings, "rope.dimension_count", REQUIRED, MAX_HEAD_DIM);
    shape->rotary_dim = shape->head_dim;
    shape->value_dim = whole(settings, "attention.kv_lora_rank", REQUIRED, MAX_LATENT_DIM);
    int whole_key = (int)number(settings, "attention.key_length_mla", REQUIRED, shape->head_dim + 1,
                                MAX_WIDTH);
    shape->scale = (float)(1 / sqrt(whole_key));
    config->latent.plain_dim = whole_key - shape->head_dim;
    config->latent.value_dim = whole(settings, "attention.value_length_mla", REQUIRED, MAX_WIDTH);
    config->latent.q_rank = optional(settings, "attention.q_lora_rank", MAX_WIDTH);
    expect(settings, "attention.head_count_kv", 1);
    expect(settings, "attention.key_length", key_dim(shape));
    expect(settings, "attention.value_length", shape->value_dim);
}

static void read_attention(Settings settings, Config *config) {
    const Architecture *architecture = config->architecture;
    AttentionShape *shape = &config->attention;
    shape->heads = whole(settings, "attention.head_count", REQUIRED, MAX_HEADS);
    if (architecture->latent) read_latent_heads(settings, config);
    else read_heads(settings, config);
    if (shape->heads % shape->kv_heads || shape->head_dim % 2 || shape->rotary_dim % 2)
        reject("%s: %d heads of size %d over %d key heads, with RoPE on %d, is unsupported",
               settings.gguf->path, shape->heads, shape->head_dim, shape->kv_heads,
               shape->rotary_dim);
    shape->split_pairs = architecture->split_pairs;
    shape->norm_epsilon = positive(settings, "attention.layer_norm_rms_epsilon", REQUIRED);
    shape->window = optional(settings, "attention.sliding_window", MAX_SETTING);
    if (shape->window && architecture->full_period)
        config->full_period = whole(settings, "attention.sliding_window_pattern",
                                    architecture->full_period, MAX_SETTING);
    if (!shape->window) shape->window = MAX_SETTING;
    if (architecture->no_rope_period)
        config->no_rope_period =
            whole(settings, "no_rope_layer_interval", architecture->no_rope_period, MAX_SETTING);
    expect(settings, "attention.causal", 1);
}

static void limit_context(Config *config, int positions, const char *reason) {
    if (config->attention.context && config->attention.context <= positions) return;
    config->attention.context = positions;
    config->context_limit = reason;
}

/* Beyond the last two limits, the model computes something that the engine does not. */
static void read_context(Settings settings, Config *config) {
    limit_context(config, whole(settings, "context_length", REQUIRED, MAX_SETTING),
                  "the model's context");
    int trained = whole(settings, "rope.scaling.original_context_length", MAX_SETTING, MAX_SETTING);
    if (gguf_tensor(settings.gguf, "rope_factors_long.weight"))
        limit_context(config, trained,
                      "the engine, which lacks LongRoPE's long factors, can run: "
                      "original_max_position_embeddings");
    if (!config->architecture->indexer) return;
    limit_context(config, whole(settings, "attention.indexer.top_k", REQUIRED, MAX_SETTING),
                  "the engine, which lacks the sparse-attention indexer, can run: index_topk");
    lookup(settings, "attention.indexer.head_count");
    lookup(settings, "attention.indexer.key_length");
}

/* YaRN also sharpens attention: every score by `sharpening` squared, and RoPE's part by its own. */
static void read_yarn(Settings settings, Config *config) {
    Rope *rope = &config->rope;
    double growth = fmax(log(rope->factor), 0);
    double sharpening = 1 + number(settings, "rope.scaling.yarn_log_multiplier", 0, 0, 1) * growth;
    rope->yarn_context =
        whole(settings, "rope.scaling.original_context_length", REQUIRED, MAX_SETTING);
    rope->fast_turns = positive(settings, "rope.scaling.yarn_beta_fast", 32);
    rope->slow_turns = positive(settings, "rope.scaling.yarn_beta_slow", 1);
    rope->magnitude *= (float)((1 + 0.1 * growth) / sharpening);
    config->attention.scale *= (float)(sharpening * sharpening);
}

/* Llama 3's scaling and LongRoPE's are no settings: they come as tensors. */
static void read_rope(Settings settings, Config *config) {
    config->rope = (Rope){positive(settings, "rope.freq_base", 10000), .factor = 1,
                          .magnitude = positive(settings, "rope.scaling.attn_factor", 1)};
    if (config->full_period)
        config->window_rope =
            (Rope){positive(settings, "rope.freq_base_swa", 10000), .factor = 1, .magnitude = 1};
    expect(settings, "rope.scaling.finetuned", 1); /* Granite's switch for RoPE itself */
    const GgufValue *scaling = lookup(settings, "rope.scaling.type");
    const char *kind = !scaling ? "none" : scaling->text ? scaling->text : "?";
    const char *allowed = config->architecture->rope_scaling;
    if (!strcmp(kind, "none")) return;
    if (!allowed || strcmp(kind, allowed))
        reject("%s: the RoPE scaling '%.80s' is unsupported", settings.gguf->path, kind);
    config->rope.factor = positive(settings, "rope.scaling.factor", REQUIRED);
    if (!strcmp(kind, "yarn")) read_yarn(settings, config);
}

static void read_experts(Settings settings, Config *config) {
    const Architecture *architecture = config->architecture;
    RouterShape *router = &config->router;
    router->experts = whole(settings, "expert_count", REQUIRED, MAX_EXPERTS);
    router->ways = whole(settings, "expert_used_count", REQUIRED, router->experts);
    router->sigmoid = whole(settings, "expert_gating_func",
                            architecture->sigmoid ? SIGMOID_GATING : SOFTMAX_GATING,
                            SIGMOID_GATING) == SIGMOID_GATING;
    router->normalise = number(settings, "expert_weights_norm", architecture->normalise, 0, 1) > 0;
    router->scale = positive(settings, "expert_weights_scale", 1) * config->residual_scale;
    /* A softmax router ranks its groups in another way. */
    router->groups =
        whole(settings, "expert_group_count", 1, router->sigmoid ? MAX(router->experts / 2, 1) : 1);
    router->groups_used =
        whole(settings, "expert_group_used_count", router->groups, router->groups);
    if (router->experts % router->groups ||
        router->experts / router->groups * router->groups_used < router->ways)
        reject("%s: %d of %d experts, from %d of %d groups, is unsupported", settings.gguf->path,
               router->ways, router->experts, router->groups_used, router->groups);
    config->expert_hidden =
        whole(settings, "expert_feed_forward_length", config->hidden, MAX_WIDTH);
    config->shared_hidden =
        optional(settings, "expert_shared_count", MAX_EXPERTS) * config->expert_hidden;
    lookup(settings, "leading_dense_block_count"); /* the tensors tell which layers are dense */
}

static void refuse_other_settings(Settings settings) {
    const Gguf *gguf = settings.gguf;
    size_t length = strlen(settings.prefix);
    for (const GgufValue *v = gguf->values; v < gguf->values + gguf->value_count; v++)
        if (!v->used && !strncmp(v->key, settings.prefix, length) && v->key[length] == '.')
            reject("%s: the setting %.80s is unsupported", gguf->path, v->key);
}

Config config_read(Gguf *gguf) {
    const Architecture *architecture = find_architecture(gguf);
    const GgufTensor *embeddings = gguf_tensor(gguf, "token_embd.weight");
    if (!embeddings) reject("%s lacks the tensor token_embd.weight", gguf->path);
    Settings settings = {gguf, architecture->name};

    Config config = {.architecture = architecture};
    config.vocab = embeddings->dims[1];
    config.layers = whole(settings, "block_count", REQUIRED, MAX_LAYERS);
    config.dim = whole(settings, "embedding_length", REQUIRED, MAX_SETTING);
    config.hidden = whole(settings, "feed_forward_length", REQUIRED, MAX_WIDTH);
    config.embedding_scale = positive(settings, "embedding_scale",
                                      architecture->scaled_embeddings ? sqrt(config.dim) : 1);
    config.residual_scale = positive(settings, "residual_scale", 1);
    config.logit_scale = 1 / positive(settings, "logit_scale", 1);
    config.end_token =
        (int)number((Settings){gguf, "tokenizer.ggml"}, "eos_token_id", -1, -1, config.vocab - 1);
    read_attention(settings, &config);
    read_context(settings, &config);
    read_rope(settings, &config);
    if (architecture->routed) read_experts(settings, &config);
    expect(settings, "expert_count", config.router.experts);
    expect(settings, "expert_used_count", config.router.ways);
    expect(settings, "expert_shared_feed_forward_length", config.shared_hidden);
    expect(settings, "nextn_predict_layers", 0);
    expect(settings, "vocab_size", config.vocab);
    refuse_other_settings(settings);
    return config;
}
