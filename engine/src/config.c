#include "config.h"

#include <math.h>

enum { MAX_SETTING = 1 << 30, MAX_LAYERS = 1 << 10, MAX_HEADS = 1 << 10, MAX_EXPERTS = 1 << 10 };
#define REQUIRED NAN

typedef struct {
    const char *name;
    bool split_pairs, head_norms, routed;
} Architecture;

/* GGUF files call Mistral "llama". */
static const Architecture ARCHITECTURES[] = {
    {.name = "llama"},
    {.name = "qwen2", .split_pairs = true},
    {.name = "qwen3", .split_pairs = true, .head_norms = true},
    {.name = "granitemoe", .routed = true},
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

static AttentionShape read_attention(Settings settings, int dim) {
    AttentionShape shape = {0};
    shape.heads = whole(settings, "attention.head_count", REQUIRED, MAX_HEADS);
    shape.kv_heads = whole(settings, "attention.head_count_kv", shape.heads, shape.heads);
    shape.head_dim = whole(settings, "attention.key_length", dim / shape.heads, MAX_HEAD_DIM);
    shape.context = whole(settings, "context_length", REQUIRED, MAX_SETTING);
    shape.window = whole(settings, "attention.sliding_window", shape.context, MAX_SETTING);
    shape.scale = positive(settings, "attention.scale", 1 / sqrt(shape.head_dim));
    shape.norm_epsilon = positive(settings, "attention.layer_norm_rms_epsilon", REQUIRED);
    if (shape.heads % shape.kv_heads || shape.head_dim % 2)
        reject("%s: %d heads of size %d over %d key heads is unsupported", settings.gguf->path,
               shape.heads, shape.head_dim, shape.kv_heads);
    expect(settings, "attention.value_length", shape.head_dim);
    expect(settings, "attention.causal", 1);
    expect(settings, "rope.dimension_count", shape.head_dim);
    return shape;
}

/* Llama 3's scaling is no setting: it comes as the tensor rope_freqs. */
static void refuse_other_settings(Settings settings) {
    const Gguf *gguf = settings.gguf;
    const GgufValue *scaling = lookup(settings, "rope.scaling.type");
    if (scaling && (scaling->kind != VALUE_TEXT || strcmp(scaling->text, "none")))
        reject("%s: the RoPE scaling '%.80s' is unsupported", gguf->path,
               scaling->text ? scaling->text : "?");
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

    Config config = {.architecture = architecture->name, .head_norms = architecture->head_norms};
    config.vocab = embeddings->dims[1];
    config.layers = whole(settings, "block_count", REQUIRED, MAX_LAYERS);
    config.dim = whole(settings, "embedding_length", REQUIRED, MAX_SETTING);
    config.hidden = whole(settings, "feed_forward_length", REQUIRED, MAX_SETTING);
    config.attention = read_attention(settings, config.dim);
    config.attention.split_pairs = architecture->split_pairs;
    config.rope_base = positive(settings, "rope.freq_base", 10000);
    config.embedding_scale = positive(settings, "embedding_scale", 1);
    config.residual_scale = positive(settings, "residual_scale", 1);
    config.logit_scale = 1 / positive(settings, "logit_scale", 1);
    config.end_token =
        (int)number((Settings){gguf, "tokenizer.ggml"}, "eos_token_id", -1, -1, config.vocab - 1);
    if (architecture->routed) {
        config.experts = whole(settings, "expert_count", REQUIRED, MAX_EXPERTS);
        config.experts_used = whole(settings, "expert_used_count", REQUIRED, config.experts);
    }
    expect(settings, "expert_count", config.experts);
    expect(settings, "expert_used_count", config.experts_used);
    expect(settings, "expert_shared_feed_forward_length", 0);
    expect(settings, "vocab_size", config.vocab);
    expect(settings, "rope.scaling.finetuned", 1); /* Granite's switch for RoPE itself */
    refuse_other_settings(settings);
    return config;
}
