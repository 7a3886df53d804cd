"""A float ONNX file as a torch module, so that the rest of ptq can treat it as any other model.

finding.py   which file `--model` names, and the files of its weights
reading.py   from that file to a graph in one plain form
lifting.py   taking its weights out into torch modules, which leaves a "skeleton"
layer_nodes.py   which nodes are layers
program.py   a skeleton as a list of steps, divided into blocks
model.py     the module, which runs those steps
loading.py   all of that in turn
proof.py     the proof that the module computes what the file does
"""
