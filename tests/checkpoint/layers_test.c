// Settings and tensors in, a matrix or a refusal out.
#include <inttypes.h>
#include <stdio.h>

#include "checkpoint/fixture.h"
#include "runtime/numbers.h"

// Unless a row says otherwise, layers have 64 inputs, 16 outputs and groups of 32.
#define GPTQ "'quant_method':'gptq','bits':4,'group_size':32"
#define GPTQ_WITH(zeros) "l.qweight:I32:8,16 l.scales:F16:2,16 l.qzeros:I32:2,2=" zeros
#define GPTQ_LAYER GPTQ_WITH("77777777")
#define GPTQ_3 "'quant_method':'gptq','bits':3,'group_size':32"
#define GPTQ_3_LAYER                                                                               \
    "l.qweight:I32:6,32 l.scales:F16:2,32 l.qzeros:I32:2,3=db6db6db,b6db6db6,6db6db6d"
#define GPTQ_8_LAYER "l.qweight:I32:16,16 l.scales:F16:2,16 l.qzeros:I32:2,4"
#define MARLIN_LAYER "l.B:I32:4,128 l.s:F16:2,64"

#define MLX "'bits':4,'group_size':32"
#define MLX_LAYER "l.weight:U32:16,8 l.scales:BF16:16,2 l.biases:BF16:16,2"

#define FP8 "'quant_method':'fp8'"
#define FP8_CODES "l.weight:F8_E4M3:16,64"
#define FP8_LAYER FP8_CODES " l.weight_scale:F32:1"

#define DIVIDING FP8 ",'weight_scale_semantics':'inverse'"
#define DIVISORS(shape) FP8_CODES " l.weight_scale_inv:F32:" shape
#define DIVIDING_READ(blocks) "fp8_dividing 8 64x16 " blocks " weight weight_scale_inv"

#define ROUND "'quant_method':'auto-round','bits':4,'group_size':32,'sym':true,'data_type':'int'"
#define PACKING(name) ROUND ",'packing_format':'auto_round" name "'"
#define ROUND_FP8                                                                                  \
    "'quant_method':'auto-round','bits':8,'data_type':'fp','activation_scheme':'dynamic'"
#define EXTRA(entries) PACKING(":auto_gptq") ",'extra_config':{" entries "}"
#define TO_8 ":{'bits':8,'sym':false}"

#define CT "'quant_method':'compressed-tensors','format':'pack-quantized'"
#define GROUP(targets, weights) "{'targets':[" targets "],'weights':{" weights "}}"
#define INT(bits) "'type':'int','num_bits':" #bits ",'strategy':'group','group_size':32"
#define CT_INT4(...) CT ",'config_groups':{'a':" GROUP("'Linear'", INT(4) __VA_ARGS__) "}"
#define CT_FP8(more, ...)                                                                          \
    CT ",'config_groups':{'a':{'targets':['Linear'],'format':'float-quantized',"                   \
       "'weights':{'type':'float','num_bits':8," more "}" __VA_ARGS__ "}}"
#define CT_CODES "l.weight_packed:I32:16,8 l.weight_scale:BF16:16,2"
#define CT_LAYER CT_CODES " l.weight_shape:I64:2=10,0,40,0"
// Two groups, of which only the one with 4 bits fits the layer.
#define CT_PICK(first, first_bits, second, second_bits)                                            \
    CT ",'config_groups':{'a':" GROUP(first, INT(first_bits)) ",'b':" GROUP(second,                \
                                                                            INT(second_bits)) "}"

#define CT_AS(format, weights)                                                                     \
    "'quant_method':'compressed-tensors','format':'" format                                        \
    "','config_groups':{'a':" GROUP("'Linear'", weights) "}"
#define CT_MXFP4 CT_AS("mxfp4-pack-quantized", "'type':'float','num_bits':4,'group_size':32")
#define CT_NVFP4                                                                                   \
    CT_AS("nvfp4-pack-quantized",                                                                  \
          "'type':'float','num_bits':4,'group_size':16,'strategy':'tensor_group'")
#define CT_NVFP4_CODES "l.weight_packed:U8:16,32 l.weight_scale:F8_E4M3:16,4"
#define INT_LAYER "l.weight:I8:16,64 l.weight_scale:BF16:16,2"

#define MXFP4_LAYER "l.weight:U8:16,32 l.weight_scale:U8:16,2"
#define NVFP4_CODES "l.weight:U8:16,32 l.weight_scale:F8_E4M3:16,4"
#define NVFP4_LAYER NVFP4_CODES " l.weight_scale_2:F32: l.input_scale:F32:"
#define MLX_NVFP4 "l.weight:U32:16,8 l.scales:U8:16,4"
#define MODELOPT(algorithm) "'quant_method':'modelopt','quant_algo':'" algorithm "'"
#define MIXED(entries) MODELOPT("MIXED_PRECISION") ",'quantized_layers':{" entries "}"
#define QUARK_FP4 "{'weight':{'dtype':'fp4','qscheme':'per_group','scale_format':'e8m0'}}"
#define QUARK(global) "'quant_method':'quark','global_quant_config':" global

#define MXFP4_READ "mxfp4 4 64x16 32/0 "
#define NVFP4_READ "nvfp4 4 64x16 16/0 "
#define AWQ_READ "awq 4 64x16 32/0 qweight scales qzeros"
#define GPTQ_READ "gptq 4 64x16 32/0 qweight scales qzeros"
#define GPTQ_8_READ "gptq 8 64x16 32/0 qweight scales qzeros"
#define MARLIN_READ "marlin 4 64x64 32/0 B s"
#define MLX_READ "mlx 4 64x16 32/0 weight scales biases"
#define FP8_READ "fp8 8 64x16 -1/-1 weight weight_scale"
#define CT_READ "compressed-tensors 4 64x16 32/0 weight_packed weight_scale"

// `expected` is the format, bits, KxN, group_size/block_rows and the tensors in the matrix's order.
// A global scale is marked as a factor (*), a divisor (/) or a maximum (^).
static const struct good_layer {
    const char *settings, *tensors, *expected;
    mircuda_activations activations;
} accepted[] = {
    {AWQ, AWQ_LAYER " l.bias:F16:16", AWQ_READ " bias"},
    {"'version':'GEMM','quant_method':'AWQ','w_bit':4,'bits':null,'q_group_size':32.0", AWQ_LAYER,
     AWQ_READ},
    {AWQ ",'zero_point':false,'sym':true,'desc_act':true", AWQ_LAYER, AWQ_READ},
    {AWQ ",'dynamic':{'l':{'group_size':64}}",
     "l.qweight:I32:64,2 l.qzeros:I32:1,2 l.scales:F16:1,16",
     "awq 4 64x16 64/0 qweight scales qzeros"},
    {AWQ, AWQ_LAYER " mlp.act.scales:F16:64 l_norm.weight:F16:64", AWQ_READ},
    {AWQ, "l.weight:BF16:16,64 l.bias:F32:16", "plain 16 64x16 -1/0 weight bias"},
    {"", "l.weight:F32:16,64", "plain 32 64x16 -1/0 weight"},

    {GPTQ ",'sym':true", GPTQ_LAYER, GPTQ_READ},
    {"'wbits':4,'group_size':32,'sym':false", GPTQ_WITH("12345678"), GPTQ_READ},
    {GPTQ ",'sym':true,'format':'GPTQ_V2','checkpoint_format':'gptq_v2'", GPTQ_WITH("88888888"),
     "gptq_v2 4 64x16 32/0 qweight scales qzeros"},
    {GPTQ ",'desc_act':true", GPTQ_LAYER " l.g_idx:I32:64=1,0", GPTQ_READ " g_idx"},
    {GPTQ ",'desc_act':true,'static_groups':true", GPTQ_LAYER, GPTQ_READ},
    {GPTQ, GPTQ_LAYER " l.g_idx:I32:61", "gptq 4 61x16 32/0 qweight scales qzeros g_idx"},
    {GPTQ_3 ",'sym':true,'meta':{'quantizer':['gptqmodel:10.0.0']}", GPTQ_3_LAYER,
     "gptq 3 64x32 32/0 qweight scales qzeros"},
    {GPTQ_3 ",'meta':{'quantizer':['optimum:1.23','GPTQModel:6.9.9']}", GPTQ_3_LAYER,
     "gptq_gptqmodel6 3 64x32 32/0 qweight scales qzeros"},
    {GPTQ ",'meta':{'quantizer':'gptqmodel:1.0'},'dynamic':{'l':{'bits':3}}", GPTQ_3_LAYER,
     "gptq_gptqmodel6 3 64x32 32/0 qweight scales qzeros"},
    {GPTQ ",'dynamic':{'+:l':{'bits':8},'.*':{'bits':2}}", GPTQ_8_LAYER, GPTQ_8_READ},
    {GPTQ ",'sym':true,'dynamic':{'-:$':{},'':{'bits':8,'sym':false}}", GPTQ_8_LAYER, GPTQ_8_READ},

    {GPTQ ",'checkpoint_format':'marlin'", MARLIN_LAYER, MARLIN_READ},
    {GPTQ ",'is_marlin_format':true", MARLIN_LAYER " l.workspace:I32:16", MARLIN_READ},
    {"'quant_method':'marlin','group_size':32", MARLIN_LAYER, MARLIN_READ},

    {PACKING(":auto_gptq"), GPTQ_LAYER, GPTQ_READ},
    {ROUND, GPTQ_LAYER, GPTQ_READ},
    {PACKING(""), GPTQ_WITH("88888888"), "gptq_v2 4 64x16 32/0 qweight scales qzeros"},
    {PACKING(":gptqmodel"), GPTQ_WITH("88888888"), "gptq_v2 4 64x16 32/0 qweight scales qzeros"},
    {PACKING(":auto_awq"), AWQ_LAYER, AWQ_READ},
    {ROUND ",'packing_format':'mlx'", MLX_LAYER, MLX_READ},
    {EXTRA("'.*':{'bits':2},'l'" TO_8), GPTQ_8_LAYER, GPTQ_8_READ},
    {EXTRA("'*':{'bits':2},'.':{},'(?<=l)$'" TO_8 ",'.*':{'bits':2}"), GPTQ_8_LAYER, GPTQ_8_READ},
    {EXTRA("'.*'" TO_8 ",'l':{},'x':{'bits':16,'data_type':'float'}"), GPTQ_LAYER, GPTQ_READ},
    {EXTRA("'l|'" TO_8), GPTQ_LAYER " l|.weight:F16:1,1", GPTQ_READ},
    {ROUND_FP8 ",'group_size':0", FP8_LAYER, FP8_READ},
    {ROUND_FP8 ",'group_size':0,'extra_config':{'l':{'group_size':-1}}",
     FP8_CODES " l.weight_scale:BF16:16", "fp8 8 64x16 -1/0 weight weight_scale"},
    {ROUND_FP8 ",'packing_format':'auto_round:fp8','group_size':[8,32],'act_bits':8",
     DIVISORS("2,2"), "fp8 8 64x16 32/8 weight weight_scale_inv", MIRCUDA_ACTIVATIONS_FP8_BLOCKS},

    {PACKING(":auto_gptq") ",'act_bits':8", GPTQ_LAYER, GPTQ_READ, MIRCUDA_ACTIVATIONS_INT8},
    {PACKING(":auto_gptq") ",'act_bits':8,'act_data_type':'fp8'", GPTQ_LAYER, GPTQ_READ,
     MIRCUDA_ACTIVATIONS_FP8},
    {CT_INT4("},'input_activations':{'type':'int','num_bits':8"), CT_LAYER, CT_READ,
     MIRCUDA_ACTIVATIONS_INT8},
    {CT_INT4("},'input_activations':{'type':'float','num_bits':8"), CT_LAYER, CT_READ,
     MIRCUDA_ACTIVATIONS_FP8},
    {CT_INT4("},'input_activations':{'type':'float','num_bits':4"), CT_LAYER, CT_READ},
    {FP8 ",'activation_scheme':'dynamic','weight_block_size':[8,32]", DIVISORS("2,2"),
     "fp8 8 64x16 32/8 weight weight_scale_inv", MIRCUDA_ACTIVATIONS_FP8_BLOCKS},
    {FP8 ",'activation_scheme':'dynamic','weight_block_size':[8,32],'scale_fmt':'ue8m0'",
     DIVISORS("2,2"), "fp8 8 64x16 32/8 weight weight_scale_inv", MIRCUDA_ACTIVATIONS_FP8_UE8M0},
    {"'quant_method':'mxfp8','activation_scheme':'dynamic'",
     FP8_CODES " l.weight_scale_inv:U8:16,2", "fp8 8 64x16 32/1 weight weight_scale_inv",
     MIRCUDA_ACTIVATIONS_FP8},

    {CT_INT4(""), CT_LAYER, CT_READ},
    {CT_INT4("") ",'sparsity_config':{'format':'dense'},'transform_config':{}", CT_LAYER, CT_READ},
    {CT_INT4(",'symmetric':false"), CT_LAYER " l.weight_zero_point:I32:2,2",
     CT_READ " weight_zero_point"},
    {CT_INT4(",'actorder':'GROUP'"), CT_LAYER " l.weight_g_idx:I32:64=1,0",
     CT_READ " weight_g_idx"},
    {CT_INT4(",'actorder':'weight'"), CT_LAYER " l.weight_g_idx:I32:64=ffffffff",
     CT_READ " weight_g_idx"},
    {CT ",'config_groups':{'a':" GROUP("'l'", "'num_bits':4,'strategy':'channel'") "}",
     "l.weight_packed:I32:16,8 l.weight_scale:F16:16,1 l.weight_shape:I32:2=10,3d",
     "compressed-tensors 4 61x16 -1/0 weight_packed weight_scale"},
    {CT_PICK("'Linear'", 8, "'re:l'", 4), CT_LAYER, CT_READ},
    {CT_PICK("'re:l'", 8, "'l'", 4), CT_LAYER, CT_READ},
    {CT_PICK("'l'", 4, "'re:l','Linear'", 8), CT_LAYER, CT_READ},
    {CT_PICK("'re:l'", 8, "'re:.*'", 4), CT_LAYER, CT_READ},
    {CT_PICK("'Linear'", 4, "'Embedding'", 8), CT_LAYER, CT_READ},
    {CT_FP8("'strategy':'tensor'"), FP8_LAYER " l.input_scale:F32:1 l.k_scale:F32:", FP8_READ},
    {CT_FP8("'strategy':'channel'"), FP8_CODES " l.weight_scale:F32:16,1",
     "fp8 8 64x16 -1/0 weight weight_scale"},
    {CT_FP8("'strategy':'block','block_structure':[12,32]"), FP8_CODES " l.weight_scale:F32:2,2",
     "fp8 8 64x16 32/12 weight weight_scale"},

    {MLX ",'mode':'Affine','l':true", MLX_LAYER " l.bias:BF16:16", MLX_READ " bias"},
    {MLX ",'l':{'bits':8,'group_size':16},'l.x':false", MLX_LAYER,
     "mlx 8 32x16 16/0 weight scales biases"},

    {FP8 ",'fmt':'E4M3','weight_block_size':[128,48]", FP8_CODES " l.weight_scale_inv:U8:1,2",
     "fp8 8 64x16 48/128 weight weight_scale_inv"},
    {FP8 ",'fmt':'float8_e4m3fn'", FP8_CODES " l.weight_scale:F32:", FP8_READ},
    {DIVIDING, DIVISORS("16"), DIVIDING_READ("-1/0")},
    {FP8 ",'weight_scale_method':'tensor'", DIVISORS(""), DIVIDING_READ("-1/-1")},
    {FP8 ",'format':'float8_e4m3fn','weight_block_size':[8,32]", DIVISORS("2,2"),
     DIVIDING_READ("32/8")},
    {FP8 ",'meta':{'quantizer':['gptqmodel:7.7.0']}", DIVISORS("16"), DIVIDING_READ("-1/0")},
    {DIVIDING ",'dynamic':{'l':{'weight_block_size':[8,32]}}", DIVISORS("2,2"),
     DIVIDING_READ("32/8")},
    {DIVIDING ",'weight_block_size':[8,32],'dynamic':{'l':{'weight_scale_method':'row'}}",
     DIVISORS("16"), DIVIDING_READ("-1/0")},
    {FP8 ",'format':'fp8','activation_scheme':'static'", FP8_LAYER, FP8_READ,
     MIRCUDA_ACTIVATIONS_FP8},
    {FP8 ",'activation_scheme':'static'", FP8_LAYER, FP8_READ, MIRCUDA_ACTIVATIONS_FP8},
    {FP8 ",'activation_scheme':'dynamic'", FP8_LAYER, FP8_READ, MIRCUDA_ACTIVATIONS_FP8},
    {FP8 ",'activation_scheme':'dynamic','scale_fmt':'ue8m0'", FP8_LAYER, FP8_READ,
     MIRCUDA_ACTIVATIONS_FP8},
    {CT_FP8("'strategy':'tensor'", ",'input_activations':{'type':'float','num_bits':8}"), FP8_LAYER,
     FP8_READ, MIRCUDA_ACTIVATIONS_FP8},
    {CT_FP8("'strategy':'tensor'", ",'input_activations':{'type':'int','num_bits':8}"), FP8_LAYER,
     FP8_READ, MIRCUDA_ACTIVATIONS_INT8},

    {CT_MXFP4 ",'version':'0.14.0'", "l.weight_packed:U8:16,32 l.weight_scale:U8:16,2",
     MXFP4_READ "weight_packed weight_scale"},
    {CT_NVFP4, CT_NVFP4_CODES " l.weight_global_scale:F32:1 l.input_global_scale:F32:1",
     NVFP4_READ "weight_packed weight_scale /weight_global_scale"},
    {CT_AS("mxfp8-quantized", "'type':'float','num_bits':8,'group_size':32"),
     FP8_CODES " l.weight_scale:U8:16,2", "fp8 8 64x16 32/0 weight weight_scale"},
    {CT_AS("int-quantized", INT(4)), INT_LAYER, "int-quantized 4 64x16 32/0 weight weight_scale"},
    {CT_AS("naive-quantized", "'type':'int','num_bits':8,'strategy':'tensor','symmetric':false"),
     "l.weight:I8:16,64 l.weight_scale:F16:1 l.weight_zero_point:I8:1",
     "int-quantized 8 64x16 -1/-1 weight weight_scale weight_zero_point"},
    {MLX ",'mode':'mxfp4'", "l.weight:U32:16,8 l.scales:U8:16,2", MXFP4_READ "weight scales"},
    {MLX ",'mode':'mxfp4','l':{'group_size':32}", MLX_LAYER, MLX_READ},
    {MLX ",'l':{'mode':'nvfp4'}", MLX_NVFP4, NVFP4_READ "weight scales"},
    {MLX ",'l':{'mode':'nvfp4','global_scale':true}",
     MLX_NVFP4 " l.global_scale:F32:", NVFP4_READ "weight scales ^global_scale"},
    {"'bits':8,'mode':'mxfp8'", "l.weight:U32:16,16 l.scales:U8:16,2",
     "fp8 8 64x16 32/0 weight scales"},
    {FP8 ",'activation_scheme':'dynamic','weight_block_size':[128,128]",
     "l.weight:I8:16,32 l.scale:F8_E8M0:16,2", MXFP4_READ "weight scale", MIRCUDA_ACTIVATIONS_FP8},
    {FP8 ",'moe_quant_algo':'NVFP4'", NVFP4_LAYER,
     NVFP4_READ "weight weight_scale *weight_scale_2"},
    {FP8 ",'moe_quant_algo':'NVFP4'", FP8_LAYER, FP8_READ},
    {"'quant_method':'mxfp8','moe_quant_algo':'NVFP4'",
     CT_NVFP4_CODES " l.weight_global_scale:F32:1",
     NVFP4_READ "weight_packed weight_scale /weight_global_scale"},
    {"'quant_method':'mxfp8'", FP8_CODES " l.weight_scale_inv:U8:16,2",
     "fp8 8 64x16 32/1 weight weight_scale_inv"},
    {"'quant_algo':'nvfp4'", NVFP4_LAYER, NVFP4_READ "weight weight_scale *weight_scale_2"},
    {MODELOPT("W4A8_NVFP4_FP8") ",'group_size':32",
     "l.weight:U8:16,32 l.weight_scale:F8_E4M3:16,2 l.weight_scale_2:F32:",
     "nvfp4 4 64x16 32/0 weight weight_scale *weight_scale_2", MIRCUDA_ACTIVATIONS_FP8},
    {"'quant_method':'modelopt_fp4','quant_algo':'NVFP4'", NVFP4_LAYER,
     NVFP4_READ "weight weight_scale *weight_scale_2"},
    {MODELOPT("W4A8_MXFP4_FP8"), MXFP4_LAYER, MXFP4_READ "weight weight_scale",
     MIRCUDA_ACTIVATIONS_FP8},
    {MODELOPT("FP8"), FP8_LAYER, FP8_READ, MIRCUDA_ACTIVATIONS_FP8},
    {MODELOPT("FP8_PER_CHANNEL_PER_TOKEN"), FP8_CODES " l.weight_scale:F32:16",
     "fp8 8 64x16 -1/0 weight weight_scale", MIRCUDA_ACTIVATIONS_FP8},
    {MODELOPT("FP8_PB_WO"), "l.weight:F8_E4M3:16,320 l.weight_scale:F32:1,1,3,1",
     "fp8 8 320x16 128/128 weight weight_scale"},
    {MIXED("'k':{'quant_algo':'FP8'},'l':{'quant_algo':'MXFP4'}"), MXFP4_LAYER,
     MXFP4_READ "weight weight_scale"},
    {QUARK(QUARK_FP4) ",'algo_config':[{'name':'autosmoothquant'}]", MXFP4_LAYER,
     MXFP4_READ "weight weight_scale"},
    {QUARK("{}") ",'layer_quant_config':{'*k':{},'*[lm]':" QUARK_FP4 ",'l':{}}", MXFP4_LAYER,
     MXFP4_READ "weight weight_scale"},
    {QUARK("{}") ",'layer_type_quant_config':{'Linear':" QUARK_FP4 "}", MXFP4_LAYER,
     MXFP4_READ "weight weight_scale"},
    {BNB, "l.weight:U8:512,1" BNB_TABLES BNB_STATE,
     "bitsandbytes 4 64x16 64/0 weight weight.absmax"},
    {QUARK("{'weight':{'dtype':'fp4'},'input_tensors':{'dtype':'fp8_e4m3'}}"), MXFP4_LAYER,
     MXFP4_READ "weight weight_scale", MIRCUDA_ACTIVATIONS_FP8},
    {BNB, "l.weight:BF16:256,1" BNB_TABLES BNB_STATE,
     "bitsandbytes 4 64x16 64/0 weight weight.absmax"},
};

static void describes_each_format(void **state)
{
    (void)state;
    for (const struct good_layer *row = accepted; row < accepted + COUNT_OF(accepted); row++) {
        write_checkpoint(row->settings, row->tensors);
        mircuda_checkpoint *checkpoint = open_checkpoint(".");
        struct mircuda_matrix m = {sizeof m};
        if (mircuda_checkpoint_matrix(checkpoint, "l", &m))
            stop_test("%s: %s", row->settings, mircuda_last_error());
        char text[256];
        int length = sprintf(text, "%s %d %" PRId64 "x%" PRId64 " %" PRId64 "/%" PRId64,
                             mircuda_format_name(m.format), m.bits, m.inputs, m.outputs,
                             m.group_size, m.block_rows);
        const struct mircuda_tensor tensors[] = {m.codes,   m.scales,      m.zeros,
                                                 m.offsets, m.group_index, m.bias};
        for (size_t role = 0; role < COUNT_OF(tensors); role++)
            if (tensors[role].data)
                length += sprintf(text + length, " %s", tensors[role].name + strlen("l."));
        if (m.global_scale.data)
            sprintf(text + length, " %c%s", "*/^"[m.global_scale_kind],
                    m.global_scale.name + strlen("l."));
        assert_string_equal(text, row->expected);
        assert_int_equal(m.activations, row->activations);
        assert_int_equal(mircuda_checkpoint_layer_count(checkpoint),
                         m.format != MIRCUDA_FORMAT_PLAIN);
        mircuda_checkpoint_close(checkpoint);
    }
}

static const struct bad_layer {
    const char *settings, *tensors, *words;
    mircuda_status status; // 0 for MIRCUDA_ERROR_ARGUMENT
} bad_layers[] = {
    {AWQ, "l.qzeros:I32:2,2 l.scales:F16:2,16", "l.qweight: expected this tensor"},
    {AWQ, "l.qweight:I32:64,2 l.scales:F16:2,16", "l.qzeros: expected this tensor"},
    {AWQ, "l.qweight:I32:64,2 l.qzeros:I32:2,2", "l.scales: expected this tensor"},
    {GPTQ ",'format':'marlin'", "l.s:F16:2,64", "l.B: expected this tensor"},
    {MLX, "l.weight:U32:16,8", "l.scales: expected this tensor"},
    {MLX, "l.weight:U32:16,8 l.scales:BF16:16,2", "l.biases: expected this tensor"},
    {MLX, AWQ_LAYER, "l: expected a quant_method"},
    {MLX, CT_CODES, "MLX has no tensor l.weight_packed"},
    {MLX, FP8_CODES " l.weight_scale:F32:1", "MLX has no tensor l.weight_scale"},
    {FP8, FP8_CODES, "l.weight_scale_inv: expected this tensor or l.weight_scale"},
    {FP8, "l.weight_scale_inv:F32:1,1", "l.weight: expected this tensor"},
    {CT_INT4(""), CT_CODES, "l.weight_shape: expected this tensor"},
    {CT_INT4(""), AWQ_LAYER, "l.weight_packed: expected this tensor"},
    {"'quant_method':'mxfp4'", AWQ_LAYER, "l.weight: expected this tensor in a mxfp4"},
    {"", AWQ_LAYER, "no quantization settings"},

    {AWQ, "l.qweight:I32:128 l.qzeros:I32:2,2 l.scales:F16:2,16", "l.qweight: expected a matrix"},
    {AWQ, AWQ_LAYER " l.g_idx:I32:64", "l.g_idx: the format awq has no"},
    {AWQ, AWQ_LAYER " l.pre_quant_scale:F16:64", "l.pre_quant_scale: the format awq has no"},
    {GPTQ, GPTQ_LAYER " l.lora_A.default.weight:F16:4,64", "l.lora_A.default.weight: the format"},
    {CT_INT4(""), CT_LAYER " l.v_input.weight:F32:64,64", "l.v_input.weight: the format"},
    {CT_INT4(""), CT_LAYER " l.Input_scale:F32:1", "l.Input_scale: the format"},
    {MLX, MLX_LAYER " l.global_scale:F32:", "l.global_scale: the format"},
    {FP8, FP8_LAYER " l.weight_scale_inv:F32:1", "l.weight_scale: the format"},
    {DIVIDING, FP8_LAYER, "l.weight_scale_inv: expected this tensor"},
    {FP8, "l.weight:F8_E4M3:4,16,64 l.weight_scale:F32:4", "a stack of matrices"},
    {ROUND, GPTQ_WITH("88888888"), "l.qzeros: expected 0x77777777"},
    {EXTRA("'l':{'bits':16}"), GPTQ_LAYER, "settings exclude it"},
    {GPTQ, GPTQ_8_LAYER, "l.qweight gives 128 inputs and 16 outputs as gptq with 4 bits"},
    {GPTQ, GPTQ_LAYER " l.g_idx:I32:32", "l.g_idx: expected I32 [64], got I32 [32]"},
    {GPTQ, GPTQ_LAYER " l.g_idx:I32:64=2", "l.g_idx: expected groups 0 to 1"},
    {GPTQ ",'desc_act':true", GPTQ_LAYER, "l.g_idx: the settings' desc_act"},
    {GPTQ ",'sym':true", GPTQ_WITH("88888888"), "l.qzeros: expected 0x77777777"},
    {GPTQ ",'sym':true,'format':'gptq_v2'", GPTQ_LAYER, "l.qzeros: expected 0x88888888"},
    {GPTQ ",'dynamic':{'l':{},'-:l':{}}", GPTQ_LAYER, "settings exclude it"},
    {MLX ",'l':false", MLX_LAYER, "settings exclude it"},
    {FP8, "l.weight:BF16:16,64 l.weight_scale:F32:1", "l.weight: expected U8 or F8_E4M3"},
    {FP8, "l.weight:F4:16,64 l.weight_scale:F32:1", "l.weight: the type F4",
     MIRCUDA_ERROR_UNSUPPORTED},

    {CT_INT4(""), CT_LAYER " l.weight_zero_point:I32:2,2", "symmetric: true, but"},
    {CT_INT4(",'symmetric':false"), CT_LAYER, "l.weight_zero_point: the settings say"},
    {CT_INT4(",'actorder':true"), CT_LAYER, "l.weight_g_idx: the settings' desc_act or actorder"},
    {CT_INT4(""), CT_LAYER " l.weight_g_idx:I32:64=1,0", "l.weight_g_idx: expected groups in"},
    {CT_INT4(""), CT_CODES " l.weight_shape:I64:2=10,0,80,0", "l.weight_shape gives 128 inputs"},
    {CT_INT4(""), CT_CODES " l.weight_shape:I64:1", "l.weight_shape: expected I64"},
    {CT_PICK("'l'", 4, "'Linear'", 4) ",'ignore':['re:.*']", CT_LAYER, "exclude it by \".*\""},
    {CT_PICK("'l'", 4, "'Linear'", 4) ",'ignore':['l']", CT_LAYER, "exclude it by \"l\""},
    {CT_PICK("'l.x'", 4, "'re:$'", 4), CT_LAYER, "no entry of config_groups"},
    {CT_FP8("'strategy':'tensor'"), FP8_CODES " l.weight_scale:F32:1 l.weight_zero_point:U8:1",
     "l.weight_zero_point: the format fp8 has no"},

    {CT_NVFP4, CT_NVFP4_CODES, "l.weight_global_scale: expected this tensor"},
    {MODELOPT("NVFP4"), NVFP4_CODES, "l.weight_scale_2: expected this tensor"},
    {MODELOPT("NVFP4"), NVFP4_LAYER " l.pre_quant_scale:F16:64", "l.pre_quant_scale: the format"},
    {MODELOPT("MXFP4"), NVFP4_LAYER, "l.weight_scale: expected"},
    {MIXED("'l.x':{'quant_algo':'NVFP4'}"), NVFP4_LAYER, "or quantized_layers targets it"},
    {FP8, NVFP4_LAYER, "l.weight_scale: expected"},
    {MLX ",'l':{'mode':'nvfp4','global_scale':true}", MLX_NVFP4, "l.global_scale: expected this"},
    {CT_AS("int-quantized", INT(8) ",'symmetric':false"), INT_LAYER,
     "l.weight_zero_point: the settings say"},
    {QUARK(QUARK_FP4) ",'layer_quant_config':{'?':{'weight':null}}", MXFP4_LAYER,
     "exclude it by \"?\""},
    {BNB, "l.weight:U8:512,1" BNB_TABLES, "bitsandbytes__nf4: expected this tensor"},
    {BNB, "l.weight:U8:256,1" BNB_TABLES BNB_STATE, "bitsandbytes__nf4 gives 64 inputs and 16"},
    {BNB, "l.weight:U8:512,1" BNB_TABLES BNB_STATE " l.weight.nested_absmax:F32:1",
     "l.weight.nested_absmax: the format"},
    {BNB, "l.weight:U8:512,1" BNB_TABLES " l.weight.quant_state.bitsandbytes__fp4:U8:0",
     "bitsandbytes__fp4: ", MIRCUDA_ERROR_FILE},
};

static void lists_a_bad_layer_and_refuses_it_by_name(void **state)
{
    (void)state;
    for (const struct bad_layer *row = bad_layers; row < bad_layers + COUNT_OF(bad_layers); row++) {
        write_checkpoint(row->settings, row->tensors);
        mircuda_checkpoint *checkpoint = open_checkpoint(".");
        assert_int_equal(mircuda_checkpoint_layer_count(checkpoint), 1);
        assert_refused(mircuda_checkpoint_matrix(checkpoint, "l", mircuda_matrix()),
                       row->status ? row->status : MIRCUDA_ERROR_ARGUMENT, row->words);
        mircuda_checkpoint_close(checkpoint);
    }
}

struct bad_settings {
    const char *settings, *words;
};

static const struct bad_settings unsupported[] = {
    {"'quant_method':'hqq'", "\"hqq\" is not supported"},
    {"'nbits':4", "quant_method"},
    {"'load_in_8bit':true", "load_in_8bit is not"},
    {CT_MXFP4 ",'version':'0.13.0'", "MXFP4 from compressed-tensors 0.13.0 is not"},
    {MODELOPT("NVFP4_AWQ"), "quant_algo: \"NVFP4_AWQ\""},
    {MIXED("'x':{'quant_algo':'NVFP4_SVD'}"), "x: quant_algo: \"NVFP4_SVD\""},
    {FP8 ",'moe_quant_algo':'W4A8_AWQ'", "moe_quant_algo"},
    {QUARK("{'weight':{'dtype':'fp6_e2m3'}}"), "global_quant_config: weight: dtype: \"fp6_e2m3\""},
    {QUARK("{'weight':[]}"), "a list of stages"},
    {QUARK(QUARK_FP4) ",'export':{'weight_format':'fake_quantized'}", "fake_quantized"},
    {QUARK(QUARK_FP4) ",'algo_config':[{'name':'gptq'},{'name':'rotation'}]",
     "algo_config: name: \"rotation\""},
    {AWQ ",'version':'GEMV'", "version: \"GEMV\""},
    {AWQ ",'version':'gemm','format':'gemv_fast'", "gemv_fast"},
    {AWQ ",'backend':'llm-awq'", "llm-awq"},
    {AWQ ",'dynamic':{'x':{'format':'gemv'}}", "x: checkpoint_format|format: \"gemv\""},
    {GPTQ ",'rotation':'random'", "rotation is not supported"},
    {GPTQ ",'meta':{'rotation':'hadamard'}", "meta: rotation is not"},
    {GPTQ ",'dynamic':{'x':{'adapter':{'rank':8}}}", "dynamic: x: adapter is not"},
    {ROUND ",'spinquant_config':{'r1':true}", "spinquant_config is not"},
    {EXTRA("'x':{'rotation_config':{'block_size':32}}"), "extra_config: x: rotation_config is not"},
    {EXTRA("'x':{'data_type':'mx_fp'}"), "x: data_type: \"mx_fp\""},
    {EXTRA("'x':{'data_type':'fp'}"), "x: bits: expected 8"},
    {PACKING(":llm_compressor"), "packing_format: \"auto_round:llm_compressor\""},
    {DIVIDING ",'dynamic':{'x':{'format':'float8_e5m2'}}", "float8_e5m2"},
    {FP8 ",'weight_scale_semantics':'direct'", "weight_scale_semantics"},
    {FP8 ",'scale_fmt':'ue4m3'", "scale_fmt"},
    {MLX ",'x':{'bits':4,'global_scale':true}", "x: global_scale is not"},
    {CT ",'moe_sparsity_config':{'method':'prune'}", "moe_sparsity_config is not"},
    {CT_INT4(",'sub_block_structure':[1,16]"), "a: weights: sub_block_structure is not"},
    {"'w_bit':3,'q_group_size':32", "bits: expected 4"},
    {GPTQ ",'checkpoint_format':'gptq_p'", "gptq_p"},
    {GPTQ ",'format':'bitblas'", "bitblas"},
    {GPTQ ",'pack_dtype':'int16'", "pack_dtype: \"int16\""},
    {GPTQ ",'dynamic':{'x':{'bits':5}}", "x: bits: expected 2, 3, 4 or 8"},
    {GPTQ ",'format':'marlin','desc_act':true", "desc_act"},
    {GPTQ ",'format':'marlin','sym':false", "sym"},
    {MLX ",'x':{'mode':'mxfp6'}", "x: mode: \"mxfp6\""},
    {"'bits':0,'group_size':32", "bits: expected"},
    {FP8 ",'fmt':'e5m2'", "e5m2"},
    {CT ",'transform_config':{'a':1}", "transform_config"},
    {CT ",'sparsity_config':{'format':'sparse-24-bitmask'}", "sparsity_config"},
    {CT ",'config_groups':{'a':{'format':'marlin-24','weights':{}}}", "marlin-24"},
    {CT ",'config_groups':{'a':" GROUP("", "'type':'float'") "}", "type: \"float\""},
    {CT_FP8("'strategy':'tensor_group'"), "tensor_group"},
    {CT_FP8("'symmetric':false"), "asymmetric"},
};

static const struct bad_settings malformed[] = {
    {"'quant_method':'gptq','bits':4", "groupsize: expected a 32-bit integer"},
    {"'w_bit':4,'group_size':0", "group_size: expected at least 1"},
    {"'w_bit':4,'group_size':4294967328", "got 4294967328"},
    {"'w_bit':4,'group_size':NaN", "expected a JSON int"},
    {"'w_bit':4.5", "got 4.5"},
    {"'w_bit':'4'", "got \"4\""},
    {AWQ ",'w_bit':8", "wbits: expected one value, got 4 and 8"},
    {GPTQ ",'format':'gptq','checkpoint_format':'gptq_v2'", "expected one value"},
    {GPTQ ",'dynamic':{'(':{}}", "regular expression \"(\""},
    {GPTQ ",'dynamic':[]", "dynamic: expected a JSON object, got array"},
    {FP8 ",'weight_block_size':[128,0]", "weight_block_size: expected two positive sizes"},
    {FP8 ",'weight_scale_method':'block'", "weight_block_size: expected two"},
    {"'quant_method':'auto-round','bits':4,'group_size':32,'sym':false", "packing_format"},
    {EXTRA("'x':8"), "extra_config: x: the entry: expected a JSON object"},
    {CT_FP8("'strategy':'block'"), "block_structure"},
    {MLX ",'mode':'nvfp4'", "a group_size of 16 with it, got 4 and 32"},
    {MODELOPT("MIXED_PRECISION"), "quantized_layers: expected"},
};

static void refuses_settings_at_open(void **state)
{
    (void)state;
    for (const struct bad_settings *row = unsupported; row < unsupported + COUNT_OF(unsupported);
         row++) {
        write_checkpoint(row->settings, AWQ_LAYER);
        assert_open_refused(".", MIRCUDA_ERROR_UNSUPPORTED, row->words);
    }
    for (const struct bad_settings *row = malformed; row < malformed + COUNT_OF(malformed); row++) {
        write_checkpoint(row->settings, AWQ_LAYER);
        assert_open_refused(".", MIRCUDA_ERROR_FILE, row->words);
    }
}

static void refuses_a_rotation_that_only_the_side_file_has(void **state)
{
    (void)state;
    write_checkpoint(GPTQ, GPTQ_LAYER);
    write_text("quantize_config.json", "{" GPTQ ",'rotation':'hadamard'}");
    assert_open_refused(".", MIRCUDA_ERROR_UNSUPPORTED, "quantize_config.json: rotation is not");
}

static void reads_modelopts_side_file_and_takes_the_closest_parent(void **state)
{
    (void)state;
    write_checkpoint("", "a.b.c.weight:F8_E4M3:16,64 a.b.c.weight_scale:F32:");
    write_text(
        "hf_quant_config.json",
        "{'quantization':{" MIXED("'a.b':{'quant_algo':'FP8'},'a':{'quant_algo':'NVFP4'}") "}}");
    mircuda_checkpoint *checkpoint = open_checkpoint(".");
    struct mircuda_matrix matrix = {sizeof matrix};
    assert_ok(mircuda_checkpoint_matrix(checkpoint, "a.b.c", &matrix));
    assert_int_equal(matrix.format, MIRCUDA_FORMAT_FP8);
    mircuda_checkpoint_close(checkpoint);
}

static void note_key(void *keys, mircuda_log_level level, const char *message)
{
    const char *key = strchr(message, '"');
    if (level == MIRCUDA_LOG_WARNING)
        strncat(keys, key, strcspn(key + 1, "\"") + 1);
}

static void warns_once_of_each_unknown_key(void **state)
{
    (void)state;
    static const struct bad_settings rows[] = {
        {GPTQ ",'rotation':null,'adapter':{},'z':null,'meta':{'uri':'','hessian':{'y':1}}", ""},
        {GPTQ ",'a':0,'meta':{'b':{}},'dynamic':{'x':{'Bits':8,'a':1},'y':{'Bits':8}}",
         "\"a\"b\"Bits"},
        {EXTRA("'x':{'a':1,'act_sym':true},'(':{'bits':8}"), "\"a\"("},
        {MLX ",'a':1,'b':true,'x.y':true,'z':false,'adapter':{'bits':8,'c':1}", "\"a\"b\"c"},
        {CT_FP8("'a':1,'observer':''",
                ",'b':1,'output_activations':{'c':1}") ",'d':1,"
                                                       "'kv_cache_scheme':{'num_bits':8,'e':1},'"
                                                       "sparsity_config':{'format':'dense','f':1}",
         "\"a\"b\"c\"d\"e\"f"},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        char keys[256] = "";
        write_checkpoint(rows[i].settings, "");
        mircuda_set_log(note_key, keys);
        mircuda_checkpoint_close(open_checkpoint("."));
        mircuda_set_log(NULL, NULL);
        assert_string_equal(keys, rows[i].words);
    }
}

static void lists_quantized_matrices_in_order(void **state)
{
    (void)state;
    write_checkpoint(MLX,
                     "a.weight:U32:16,8 a.scales:F16:16,2 a.t.scales:F16:16,2 B.weight:U32:1,1 "
                     "norm.weight:F16:16 head.weight:F16:16,64 mixer.s:F32:4 scales:F16:1 "
                     "experts.weight:U32:4,16,8 experts.scales:F16:4,16,2");
    mircuda_checkpoint *checkpoint = open_checkpoint(".");
    assert_int_equal(mircuda_checkpoint_layer_count(checkpoint), 4);
    const char *names[] = {"B", "a", "a.t", "experts"};
    for (int i = 0; i < 4; i++)
        assert_string_equal(mircuda_checkpoint_layer_name(checkpoint, i), names[i]);
    assert_null(mircuda_checkpoint_layer_name(checkpoint, -1));
    assert_null(mircuda_checkpoint_layer_name(checkpoint, 4));

    const char *refusals[][2] = {
        {"experts", "rank 3"}, {"norm", "rank 1"}, {"x", "no such linear"}};
    for (size_t i = 0; i < COUNT_OF(refusals); i++)
        assert_refused(mircuda_checkpoint_matrix(checkpoint, refusals[i][0], mircuda_matrix()),
                       MIRCUDA_ERROR_ARGUMENT, refusals[i][1]);
    assert_refused(mircuda_checkpoint_matrix(checkpoint, "head", &(struct mircuda_matrix){0}),
                   MIRCUDA_ERROR_ARGUMENT, "struct_size");
    mircuda_checkpoint_close(checkpoint);
}

static void gives_up_on_a_runaway_pattern(void **state)
{
    (void)state;
#define LONG_NAME "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa_"
    write_checkpoint(GPTQ ",'dynamic':{'(a+)+$':{}}", LONG_NAME ".qweight:I32:8,16");
    mircuda_checkpoint *checkpoint = open_checkpoint(".");
    assert_refused(mircuda_checkpoint_matrix(checkpoint, LONG_NAME, mircuda_matrix()),
                   MIRCUDA_ERROR_FILE, "match limit exceeded");
    mircuda_checkpoint_close(checkpoint);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        folder_test(describes_each_format),
        folder_test(lists_a_bad_layer_and_refuses_it_by_name),
        folder_test(refuses_settings_at_open),
        folder_test(refuses_a_rotation_that_only_the_side_file_has),
        folder_test(reads_modelopts_side_file_and_takes_the_closest_parent),
        folder_test(warns_once_of_each_unknown_key),
        folder_test(lists_quantized_matrices_in_order),
        folder_test(gives_up_on_a_runaway_pattern),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
