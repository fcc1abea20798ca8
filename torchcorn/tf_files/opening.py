from torchcorn.tf_files.any_form import open_model as open_model
