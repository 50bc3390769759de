# The operators that ATC parses, by the opsets from 11 on in which it does. The tests' own copy of the facts, from
# Ascend/msit@6e3e8873 (onnx.yaml) and the ONNX plugins of hicann/ops-math@c4193324, ops-nn@e5c3fa93 and ops-cv@6ae87653.
'11 12 13 14 15 16 17 18': >
  Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization BitShift Cast Ceil Celu
  Clip Compress Concat ConcatFromSequence ConstantOfShape Conv ConvTranspose Cos Cosh CumSum DepthToSpace Det Div
  Dropout Einsum Elu Equal Erf Exp Expand EyeLike Flatten Floor GRU Gather GatherElements GatherND Gemm
  GlobalAveragePool GlobalLpPool GlobalMaxPool Greater HardSigmoid Hardmax Identity If InstanceNormalization IsInf
  IsNaN LRN LSTM LeakyRelu Less LessOrEqual Log LogSoftmax LpNormalization LpPool MatMul Max MaxPool MaxRoiPool
  MaxUnpool Mean MeanVarianceNormalization Min Mod Mul Multinomial Neg NonMaxSuppression NonZero Not OneHot Or PRelu
  Pad Pow RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal ReduceL1 ReduceL2
  ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize
  ReverseSequence RoiAlign Round ScatterElements ScatterND Selu SequenceAt SequenceConstruct SequenceEmpty
  SequenceErase SequenceInsert SequenceLength Shape Shrink Sigmoid Sign Sin Sinh Size Slice Softmax Softplus Softsign
  SpaceToDepth Split SplitToSequence Sqrt Squeeze Sub Sum Tan Tanh TfIdfVectorizer ThresholdedRelu Tile TopK Transpose
  Unique Unsqueeze Where Xor
'11 12 13 14 15 16': >
  AffineGrid Upsample
'15 16 17 18': >
  Bernoulli CastLike
'18': >
  BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Col2Im Mish
'12 13 14 15 16 17 18': >
  GreaterOrEqual SoftmaxCrossEntropyLoss
'11 16 17 18': >
  GridSample
'14 15 16 17 18': >
  HardSwish Trilu
'17 18': >
  LayerNormalization
'11': >
  Scatter
'11 12 13 14 15 16 17 18 19 20 21 22 23 24 25': >
  Constant
# Huawei's own, from the plugins of hicann/ops-nn@e5c3fa93, ops-math@c4193324 and ops-transformer.
'16 15 14 13 12 11': >
  AscendAntiQuant AscendDequant AscendQuant BatchMultiClassNMS NPUPromptFlashAttention
'18 17 16 15 14 13 12 11': >
  NPURmsNorm NPURotaryMul NPUWeightQuantBatchMatmulV2
