/* Parses an .npy file that holds one array, as a tensor with no name. */
#include "internal.h"
#include "npy.h"

bool parse_npy(const struct model_file *file)
{
    char bytes[NPY_MAX_HEADER_BYTES];
    struct npy_header header;
    if (!npy_parse(bytes, fread(bytes, 1, sizeof bytes, file->stream), &header))
        return REFUSE(file, FAULT_DAMAGE, "%s", header.problem);
    const struct npy_field *field = &header.fields[0];
    if (header.is_structured || field->type == VALUE_OTHER)
        return REFUSE(file, FAULT_FORMAT,
                      "its dtype is %s; save a matrix of float32 or float16, or use safetensors",
                      header.is_structured ? "structured" : field->dtype);
    if (field->dtype[0] == '>')
        return REFUSE(file, FAULT_FORMAT, "it is big-endian; save array.astype('<%s')",
                      field->dtype + 1);
    if (header.is_fortran && header.shape.rows > 1 && header.shape.width > 1)
        return REFUSE(file, FAULT_FORMAT,
                      "it is in Fortran order, which scatters each row; save "
                      "numpy.ascontiguousarray(array)");
    uint64_t start = npy_header_bytes(bytes);
    return check_file_bytes(file,
                            start + header.shape.rows * header.shape.width * header.item_bytes) &&
           add_tensor(file, "", value_tensor_names[field->type], header.shape, start);
}
