"""The fields of Caffe 1.0's files, and of Intel's and CaffeOnSpark's dialects.

A field is `name:type`, with `[]` if it repeats, `=default`, and `@number` where it is read from
binary files. `A|B` is an enumeration. A `real` is 64 bits wide, so that 0.01 stays 0.01.
"""

BINARY = {
    "BlobShape": "dim:long[]@1",
    "BlobProto": """num:int@1 channels:int@2 height:int@3 width:int@4 data:float[]@5
        shape:BlobShape@7 double_data:real[]@8""",
    "Datum": """channels:int@1 height:int@2 width:int@3 data:bytes@4 label:int@5
        float_data:float[]@6 encoded:bool@7""",
    "SolverState": "iter:int@1 learned_net:str@2 history:BlobProto[]@3 current_step:int@4",
    # Of a .caffemodel only names and blobs matter, in each of its three historical layouts.
    "SavedNet": "name:str@1 layers:SavedV1Layer[]@2 layer:SavedLayer[]@100",
    "SavedLayer": "name:str@1 type:str@2 bottom:str[]@3 top:str[]@4 blobs:BlobProto[]@7",
    "SavedV1Layer": "layer:SavedV0Layer@1 name:str@4 blobs:BlobProto[]@6",
    "SavedV0Layer": "name:str@1 blobs:BlobProto[]@50",
}

_ENGINE = "engine:DEFAULT|CAFFE|CUDNN|MKL2017|MKLDNN"
_FILLERS = "weight_filler:Filler bias_filler:Filler"
_OLD_TRANSFORM = "scale:real=1 mean_file:str crop_size:uint mirror:bool"
_SIDES = "pad_h:uint pad_w:uint kernel_h:uint kernel_w:uint stride_h:uint stride_w:uint"
_IMAGE = "channels:uint height:uint width:uint"

# Each is a layer's `<key>_param { ... }` block.
LAYER_BLOCKS = {
    "accuracy": "top_k:uint=1 axis:int=1 ignore_label:int",
    "argmax": "out_max_val:bool top_k:uint=1 axis:int",
    "batch_norm": f"""use_global_stats:bool moving_average_fraction:real=0.999 eps:real=1e-5
        {_ENGINE}""",
    "bias": "axis:int=1 num_axes:int=1 filler:Filler",
    "clip": "min:real=-inf max:real=inf",
    "concat": f"axis:int=1 concat_dim:uint=1 {_ENGINE}",
    "contrastive_loss": "margin:real=1 legacy_version:bool",
    "convolution": f"""num_output:uint bias_term:bool=true pad:uint[] kernel_size:uint[]
        stride:uint[] dilation:uint[] {_SIDES} group:uint=1 {_FILLERS} axis:int=1
        force_nd_im2col:bool {_ENGINE}""",
    "cos_data": "source:str batch_size:uint dataframe_format:str top:CoSTop[]",
    "crop": "axis:int=2 offset:uint[]",
    "data": f"""source:str batch_size:uint rand_skip:uint backend:LEVELDB|LMDB {_OLD_TRANSFORM}
        force_encoded_color:bool prefetch:uint shuffle:bool""",
    "dropout": "dropout_ratio:real=0.5",
    "dummy_data": """data_filler:Filler[] shape:BlobShape[] num:uint[] channels:uint[]
        height:uint[] width:uint[]""",
    "eltwise": f"operation:PROD|SUM|MAX=SUM coeff:real[] stable_prod_grad:bool=true {_ENGINE}",
    "elu": "alpha:real=1",
    "embed": f"num_output:uint input_dim:uint bias_term:bool=true {_FILLERS}",
    "exp": "base:real=-1 scale:real=1 shift:real",
    "flatten": "axis:int=1 end_axis:int=-1",
    "hdf5_data": "source:str batch_size:uint shuffle:bool",
    "hdf5_output": "file_name:str",
    "hinge_loss": "norm:L1|L2",
    "image_data": f"""source:str batch_size:uint=1 rand_skip:uint shuffle:bool new_height:uint
        new_width:uint is_color:bool=true {_OLD_TRANSFORM} root_folder:str""",
    "infogain_loss": "source:str axis:int=1",
    "inner_product": f"""num_output:uint bias_term:bool=true {_FILLERS} axis:int=1 transpose:bool
        {_ENGINE}""",
    "input": "shape:BlobShape[]",
    "log": "base:real=-1 scale:real=1 shift:real",
    "loss": "ignore_label:int normalization:FULL|VALID|BATCH_SIZE|NONE=VALID normalize:bool",
    "lrn": f"""local_size:uint=5 alpha:real=1 beta:real=0.75 k:real=1
        norm_region:ACROSS_CHANNELS|WITHIN_CHANNEL {_ENGINE}""",
    "memory_data": f"batch_size:uint {_IMAGE} source:str share_in_parallel:bool",
    "mvn": "normalize_variance:bool=true across_channels:bool eps:real=1e-9",
    "parameter": "shape:BlobShape",
    "permute": "order:uint[]",
    "pooling": f"""pool:MAX|AVE|STOCHASTIC pad:uint kernel_size:uint stride:uint=1 {_SIDES}
        global_pooling:bool round_mode:CEIL|FLOOR {_ENGINE}""",
    "power": "power:real=1 scale:real=1 shift:real",
    "prelu": "filler:Filler channel_shared:bool",
    "python": "module:str layer:str param_str:str share_in_parallel:bool",
    "recurrent": f"num_output:uint {_FILLERS} debug_info:bool expose_hidden:bool",
    "reduction": "operation:SUM|ASUM|SUMSQ|MEAN axis:int coeff:real=1",
    "relu": f"negative_slope:real {_ENGINE}",
    "reshape": "shape:BlobShape axis:int num_axes:int=-1",
    "scale": "axis:int=1 num_axes:int=1 filler:Filler bias_term:bool bias_filler:Filler",
    "sigmoid": _ENGINE,
    "slice": "axis:int=1 slice_point:uint[] slice_dim:uint=1",
    "softmax": f"axis:int=1 {_ENGINE}",
    "split": _ENGINE,
    "sparse_inner_product": f"input_dim:uint num_output:uint bias_term:bool=true {_FILLERS}",
    "spp": f"pyramid_height:uint pool:MAX|AVE|STOCHASTIC {_ENGINE}",
    "swish": "beta:real=1",
    "tanh": _ENGINE,
    "threshold": "threshold:real",
    "tile": "axis:int=1 tiles:int",
    "transform": f"{_OLD_TRANSFORM} mean_value:real[] force_color:bool force_gray:bool",
    "window_data": f"""source:str batch_size:uint {_OLD_TRANSFORM} fg_threshold:real
        bg_threshold:real fg_fraction:real context_pad:uint crop_mode:str cache_images:bool
        root_folder:str""",
}

# V1's `type: INNER_PRODUCT` is today's `type: "InnerProduct"`.
V1_TYPES = """ABSVAL ACCURACY ARGMAX BNLL CONCAT CONTRASTIVE_LOSS CONVOLUTION DATA DECONVOLUTION
    DROPOUT DUMMY_DATA EUCLIDEAN_LOSS ELTWISE EXP FLATTEN HDF5_DATA HDF5_OUTPUT HINGE_LOSS IM2COL
    IMAGE_DATA INFOGAIN_LOSS INNER_PRODUCT LRN MEMORY_DATA MULTINOMIAL_LOGISTIC_LOSS MVN POOLING
    POWER RELU SIGMOID SIGMOID_CROSS_ENTROPY_LOSS SILENCE SOFTMAX SOFTMAX_LOSS SPLIT SLICE TANH
    WINDOW_DATA THRESHOLD INTEL_PACK INTEL_UNPACK"""

_ANY_LAYER = "name:str bottom:str[] top:str[] loss_weight:real[] include:Rule[] exclude:Rule[] " + (
    " ".join(f"{key}_param:{key}_param" for key in LAYER_BLOCKS)
)

TEXT = {
    **{f"{key}_param": fields for key, fields in LAYER_BLOCKS.items()},
    "CoSTop": f"""name:str {_IMAGE} out_channels:uint out_height:uint out_width:uint
        type:STRING|INT|FLOAT|INT_ARRAY|FLOAT_ARRAY|RAW_IMAGE|ENCODED_IMAGE|ENCODED_IMAGE_WITH_DIM
        sample_num_axes:int transpose:bool transform_param:transform_param""",
    "Filler": """type:str=constant value:real min:real max:real=1 mean:real std:real=1
        sparse:int=-1 variance_norm:FAN_IN|FAN_OUT|AVERAGE""",
    "NetState": "phase:TRAIN|TEST=TEST level:int stage:str[]",
    "Rule": "phase:TRAIN|TEST min_level:int max_level:int stage:str[] not_stage:str[]",
    "ParamSpec": "name:str share_mode:STRICT|PERMISSIVE lr_mult:real=1 decay_mult:real=1",
    "LayerParameter": f"""{_ANY_LAYER} type:str phase:TRAIN|TEST param:ParamSpec[]
        blobs:BlobProto[] propagate_down:bool[] engine:str source_class:str""",
    "V1LayerParameter": f"""{_ANY_LAYER} type:NONE|{"|".join(V1_TYPES.split())} param:str[]
        blobs:BlobProto[] blob_share_mode:STRICT|PERMISSIVE[] blobs_lr:real[]
        weight_decay:real[]""",
    "NetParameter": """name:str input:str[] input_shape:BlobShape[] input_dim:int[]
        force_backward:bool state:NetState debug_info:bool engine:str layer:LayerParameter[]
        layers:V1LayerParameter[]""",
    # The defaults of these are in `Solver`.
    "SolverParameter": """net:str net_param:NetParameter train_net:str test_net:str[]
        train_net_param:NetParameter test_net_param:NetParameter[] train_state:NetState
        test_state:NetState[] test_iter:int[] test_interval:int test_compute_loss:bool
        test_initialization:bool base_lr:real display:int average_loss:int max_iter:int
        iter_size:int lr_policy:str gamma:real power:real momentum:real weight_decay:real
        regularization_type:str stepsize:int stepvalue:int[] clip_gradients:real snapshot:int
        snapshot_prefix:str snapshot_diff:bool snapshot_format:HDF5|BINARYPROTO
        solver_mode:CPU|GPU device_id:int random_seed:long type:str delta:real momentum2:real
        rms_decay:real debug_info:bool snapshot_after_train:bool layer_wise_reduce:bool
        solver_type:SGD|NESTEROV|ADAGRAD|RMSPROP|ADADELTA|ADAM weights:str[] engine:str
        warmup_iter:int warmup_start_lr:real local_lr_auto:bool local_gw_ratio:real""",
}
