/* Puts the report together. For people, each entry is printed as soon as it is known. */
#include "probe/doctor/doctor.h"

#include <signal.h>
#include <stdio.h>

#include "base/buffer.h"
#include "base/log.h"
#include "base/utf8.h"

enum {
    REPORT_VERSION = 1
};

struct doctor {
    struct bh_survey *survey;
    json_t *named; /* devices */
    const char *only;
    json_t *report;
    bool prints;
    size_t failures;
};

json_t *bh_doctor_text(const char *text)
{
    struct bh_buffer mended = {0};
    bh_utf8_append_mended(&mended, text, strlen(text), true);
    json_t *result = json_string(bh_buffer_slice(&mended).data);
    bh_buffer_release(&mended);
    return result;
}

static const char *text_of(const json_t *entry, const char *key)
{
    return json_string_value(json_object_get(entry, key)) ?: "";
}

static long long count_of(const json_t *entry, const char *key)
{
    return json_integer_value(json_object_get(entry, key));
}

static bool has_failed(const json_t *entry)
{
    return json_is_false(json_object_get(entry, "passed"));
}

static void print_fact(const json_t *fact)
{
    printf("%-15s%s%s\n", text_of(fact, "name"), has_failed(fact) ? "FAILED: " : "",
           text_of(fact, "text"));
}

static void print_device(const json_t *device)
{
    printf("%-15s%s (%s), %s free of %s\n%15sdriver: %s\n%15s%s\n", text_of(device, "name"),
           text_of(device, "description"), text_of(device, "kind"),
           bh_size_text((size_t)count_of(device, "free_bytes")).text,
           bh_size_text((size_t)count_of(device, "total_bytes")).text, "",
           text_of(device, "driver"), "", text_of(device, "features"));
    if (*text_of(device, "obstacle"))
        printf("%15scannot be used: %s\n", "", text_of(device, "obstacle"));
}

static void print_examination(const json_t *examination)
{
    const char *device = text_of(examination, "device");
    const json_t *failures = json_object_get(examination, "failures");
    for (size_t at = 0; at < json_array_size(failures); at++) {
        const json_t *failure = json_array_get(failures, at);
        printf("%-15sFAILED: %s", device, text_of(failure, "op"));
        if (*text_of(failure, "variant"))
            printf(" (%s)", text_of(failure, "variant"));
        if (*text_of(failure, "type"))
            printf(", %s", text_of(failure, "type"));
        if (*text_of(failure, "kernels"))
            printf(" [%s: %s]", *device == 'V' ? "shaders" : "kernels",
                   text_of(failure, "kernels"));
        printf(": %s\n", text_of(failure, "message"));
    }
    if (count_of(examination, "checks"))
        printf("%-15s%lld of %lld checks passed", device, count_of(examination, "good"),
               count_of(examination, "checks"));
    else
        printf("%-15s%s%s", device, has_failed(examination) ? "FAILED: " : "",
               text_of(examination, "text"));
    if (count_of(examination, "not_run"))
        printf("; %lld were not run", count_of(examination, "not_run"));
    putchar('\n');
}

static void print_model(const json_t *model)
{
    printf("%-15s%s\n", "model", text_of(model, "name"));
    if (has_failed(model))
        printf("%15sFAILED: %s\n", "", text_of(model, "error"));
    if (!json_object_get(model, "kind"))
        return;
    printf("%15s%s: supported, and fits with %s\n", "", text_of(model, "kind"),
           *text_of(model, "flags") ? text_of(model, "flags") : "the flags given");
    printf("%15sdevices: %s\n", "", text_of(model, "devices"));
    if (*text_of(model, "placement"))
        printf("%15s%s\n", "", text_of(model, "placement"));
    printf("%15scontext: %lld tokens", "", count_of(model, "context"));
    if (count_of(model, "context") < count_of(model, "full_context"))
        printf(" of the model's %lld; -ctk q8_0 -ctv q8_0 make room for more",
               count_of(model, "full_context"));
    putchar('\n');
}

/* Takes over the entry. */
static void add(struct doctor *doctor, const char *section, void (*print)(const json_t *entry),
                json_t *entry)
{
    doctor->failures += has_failed(entry);
    if (doctor->prints) {
        print(entry);
        fflush(stdout);
    }
    json_array_append_new(json_object_get(doctor->report, section), entry);
}

static json_t *describe_device(enum bh_gpu_api api, int index, const struct bh_gpu_info *info)
{
    const char *kind = info->is_software ? "software" : info->is_integrated ? "integrated" : "card";
    /* clang-format off */
    return json_pack("{so so ss so so sI sI so}",
                     "name", json_sprintf("%s%d", bh_gpu_api_names[api], index),
                     "description", bh_doctor_text(info->description),
                     "kind", kind,
                     "driver", bh_doctor_text(info->driver),
                     "features", bh_doctor_text(info->features),
                     "total_bytes", (json_int_t)info->total_bytes,
                     "free_bytes", (json_int_t)info->free_bytes,
                     "obstacle", bh_doctor_text(info->obstacle));
    /* clang-format on */
}

/* A driver that is absent is no failure, but one that is there and does not work is. */
static void list_devices(struct doctor *doctor, enum bh_gpu_api api)
{
    const struct bh_api_survey *found = bh_survey_ask(doctor->survey, api);
    bool passed = json_array_size(doctor->named) || !bh_survey_is_broken(doctor->survey, api);
    json_t *text = found->error.code ? bh_doctor_text(found->error.message)
                                     : json_sprintf("built; %d device%s", found->count,
                                                    found->count == 1 ? "" : "s");
    add(doctor, "system", print_fact,
        json_pack("{ss sb so}", "name", bh_gpu_api_names[api], "passed", passed, "text", text));
    for (int at = 0; at < found->count; at++)
        add(doctor, "devices", print_device, describe_device(api, at, &found->devices[at]));
}

static void examine(struct doctor *doctor, const char *name)
{
    struct bh_error error;
    const struct bh_gpu_info *info = NULL;
    bool exists = strcmp(name, "CPU") == 0 || (info = bh_survey_find(doctor->survey, name, &error));
    add(doctor, "checks", print_examination,
        exists ? bh_doctor_examine(name, info, doctor->only, doctor->survey->patience)
               : json_pack("{ss sb so}", "device", name, "passed", false, "text",
                           bh_doctor_text(error.message)));
}

static void examine_all(struct doctor *doctor)
{
    examine(doctor, "CPU");
    const json_t *devices = json_object_get(doctor->report, "devices");
    for (size_t at = 0; at < json_array_size(devices); at++) {
        const json_t *device = json_array_get(devices, at);
        const char *name = text_of(device, "name");
        bool is_card = strcmp(text_of(device, "kind"), "card") == 0;
        if (strcmp(text_of(device, "kind"), "software") == 0)
            add(doctor, "checks", print_examination,
                json_pack("{ss so}", "device", name, "text",
                          json_sprintf("software, so it is checked only with -dev %s", name)));
        else if (is_card || !*text_of(device, "obstacle"))
            examine(doctor, name);
    }
}

static void try_models(struct doctor *doctor, json_t *launch)
{
    const json_t *models = json_object_get(launch, "models");
    for (size_t at = 0; at < json_array_size(models); at++)
        add(doctor, "models", print_model,
            bh_doctor_try_model(doctor->survey, json_array_get(models, at)));
    if (json_object_get(launch, "model_error"))
        add(doctor, "models", print_model,
            json_pack("{ss sb ss}", "name", "", "passed", false, "error",
                      text_of(launch, "model_error")));
}

int bh_doctor_run(struct bh_survey *survey, json_t *launch)
{
    signal(SIGXFSZ, SIG_IGN); /* `ulimit -f` binds shared memory, and is to be reported */
    struct doctor doctor = {
        .survey = survey,
        .named = json_object_get(launch, "devices"),
        .only = json_string_value(json_object_get(launch, "only")),
        .report = json_pack("{si s[] s[] s[] s[]}", "version", REPORT_VERSION, "system", "devices",
                            "checks", "models"),
        .prints = !json_is_true(json_object_get(launch, "json")),
    };
    json_t *facts = bh_doctor_describe_system();
    for (size_t at = 0; at < json_array_size(facts); at++)
        add(&doctor, "system", print_fact, json_incref(json_array_get(facts, at)));
    json_decref(facts);
    for (enum bh_gpu_api api = 0; api < BH_GPU_APIS; api++)
        list_devices(&doctor, api);
    if (doctor.prints)
        putchar('\n');
    for (size_t at = 0; at < json_array_size(doctor.named); at++)
        examine(&doctor, json_string_value(json_array_get(doctor.named, at)));
    if (!json_array_size(doctor.named))
        examine_all(&doctor);
    try_models(&doctor, launch);

    json_object_set_new(doctor.report, "passed", json_boolean(!doctor.failures));
    if (doctor.prints)
        puts(doctor.failures ? "\nSome checks FAILED. For a bug report, run this again with --json."
                             : "\nAll checks passed.");
    else if (json_dumpf(doctor.report, stdout, JSON_INDENT(2)) == 0)
        putchar('\n');
    json_decref(doctor.report);
    return doctor.failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
